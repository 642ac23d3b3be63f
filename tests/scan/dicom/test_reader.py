import pickle
import shutil

import imagecodecs
import numpy as np
import pytest
from pydicom import dcmread, uid
from pydicom.encaps import get_frame
from scan.builders import (
    assert_scans_equal,
    make_dicom_slices,
    make_phantom,
    set_tags,
    write_datasets,
    write_dicom_series,
)

from napari_covid_severity.scan import (
    AmbiguousScanError,
    Scan,
    ScanError,
    list_series,
    looks_like_ct,
    read_scan,
)

SCOUT = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}
MR = {"Modality": "MR", "SOPClassUID": uid.MRImageStorage}
CONTOURS = {"Modality": "RTSTRUCT", "SOPClassUID": uid.RTStructureSetStorage, "PixelData": None}
SEG = {"Modality": "SEG", "SOPClassUID": uid.SegmentationStorage}


@pytest.fixture(scope="module")
def other_chest():
    return make_phantom(seed=1)


def write_study(root, chest, other_chest):
    """Write a study whose best series, number 5, has neither the most slices nor the first name."""
    thin = make_phantom(shape=(20, 16, 16), spacing=(3, 9, 9))
    thick = Scan(other_chest.hu[::2], other_chest.affine @ np.diag([2, 1, 1, 1]))
    write_dicom_series(chest, root / "study" / "z", SeriesDescription="Thorax")
    write_dicom_series(thick, root / "study" / "thick", SeriesNumber=2)
    write_dicom_series(thin, root / "study" / "coronal", "LIP", SeriesNumber=3)
    write_dicom_series(thin, root / "study" / "mip", SeriesNumber=4, SeriesDescription="Ax MIP")
    write_dicom_series(thin, root / "study" / "head", SeriesNumber=6, BodyPartExamined="HEAD")
    for index, tags in enumerate([SCOUT, MR, CONTOURS, SEG]):
        write_datasets(
            make_dicom_slices(other_chest, **tags)[:1], root / "study" / "z", f"extra{index}"
        )
    for name, content in {"DICOMDIR": b"", "._a.dcm": b"x", "a.bin": b"\2\0\0\0" * 99}.items():
        (root / name).write_bytes(content)
        (root / "study" / "z" / name).write_bytes(content)
    return root


@pytest.fixture(scope="module")
def study_directory(chest, other_chest, tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"), chest, other_chest)


@pytest.fixture(scope="module", params=[".", "DICOMDIR"])
def best_scan(request, study_directory):
    return read_scan(study_directory / request.param)


def test_selects_best_series(chest, best_scan):
    assert_scans_equal(best_scan, chest)
    assert best_scan.series_key == best_scan.series_choices[0].key == "5"


def test_lists_series_choices(study_directory, best_scan):
    assert best_scan.series_choices == list_series(study_directory)
    assert len(best_scan.series_choices) == 5
    assert best_scan.series_choices[0].label == "Series 5: Thorax, 12 axial slices, 5 mm apart"


def test_multiple_series_warn(best_scan):
    assert len(best_scan.warnings) == 1
    assert "5 CT series" in best_scan.warnings[0]


def test_reading_creates_no_files(chest, other_chest, tmp_path):
    before = sorted(write_study(tmp_path, chest, other_chest).rglob("*"))
    read_scan(tmp_path)
    read_scan(tmp_path / "DICOMDIR")
    list_series(tmp_path)
    assert looks_like_ct(tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_selects_requested_series(other_chest, study_directory):
    file = study_directory / "study" / "thick" / "slice002.dcm"
    selectors = (dcmread(file).SeriesInstanceUID, "2", 2)
    for scan in (
        read_scan(file),
        *(read_scan(study_directory, series=series) for series in selectors),
    ):
        np.testing.assert_array_equal(scan.hu, other_chest.hu[::2])
        assert scan.warnings == ()


def test_unknown_series_lists_choices(study_directory):
    with pytest.raises(ScanError, match="Series 5: Thorax"):
        read_scan(study_directory, series="77")


def test_reads_zip(chest, study_directory, tmp_path):
    path = shutil.make_archive(tmp_path / "study", "zip", study_directory)
    scan = pickle.loads(pickle.dumps(read_scan(path)))
    assert_scans_equal(scan, chest)
    assert looks_like_ct(path)
    with scan.dicom.frames[0].open() as file:
        assert dcmread(file).InstanceNumber == 1


def test_repr_omits_patient_identifiers(chest, tmp_path):
    directory = tmp_path / "Invented"
    scan = read_scan(
        write_dicom_series(chest, directory, SeriesDescription="Chest INVENTED_MADE-UP-7")
    )
    source = scan.dicom
    assert (source.exam.patient_name, source.exam.patient_id) == ("Invented^Ida", "MADE-UP-7")
    assert source.exam.study_date == "20210304"
    text = repr((scan, source, source.frames, scan.series_choices)).lower()
    assert not any(identifier in text for identifier in ("invented", "made-up", "2021"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"PatientID": "OTHER"}),
        ({"SeriesInstanceUID": "2.25.9"}, {"SeriesInstanceUID": "2.25.9", "PatientName": "B^C"}),
        ({"PatientID": "", "PatientName": ""}, {"StudyInstanceUID": "2.25.3"}),
    ],
)
def test_multiple_patients_require_series(chest, other_chest, tmp_path, first, second):
    write_dicom_series(chest, tmp_path / "a", **first)
    write_dicom_series(other_chest, tmp_path / "b", **(first | second))
    for options in ({}, {"series": "5"}):
        with pytest.raises(AmbiguousScanError, match="--series") as raised:
            read_scan(tmp_path, **options)
    assert "Invented" not in str(raised.value) and "MADE-UP" not in str(raised.value)
    assert "patient 2/2" in raised.value.choices[1].label
    for choice, expected in zip(raised.value.choices, (chest, other_chest), strict=True):
        assert_scans_equal(read_scan(tmp_path, **choice.options), expected)


def test_reads_files_without_preamble_or_uids(chest, other_chest, tmp_path):
    for name, scan in (("a", chest), ("b", other_chest)):
        (tmp_path / name).mkdir()
        for dataset in make_dicom_slices(scan, SOPInstanceUID="", SeriesInstanceUID=""):
            del dataset.file_meta
            dataset.save_as(tmp_path / name / f"IM{dataset.InstanceNumber}", implicit_vr=True)
    first, second = (read_scan(tmp_path, series=info.key) for info in list_series(tmp_path))
    assert_scans_equal(first, chest)
    assert_scans_equal(second, other_chest)


def test_ignores_redundant_frames_in_series(chest, tmp_path):
    tags = {"SeriesInstanceUID": "2.25.9"}
    copies = make_dicom_slices(chest, InstanceNumber=99, intercept=-2000, **tags)[::3]
    scout = make_dicom_slices(chest, "LIP", **tags)[:1]
    write_datasets(scout + copies + make_dicom_slices(chest, **tags), tmp_path)
    for path in (tmp_path, tmp_path / "slice001.dcm"):
        assert_scans_equal(scan := read_scan(path), chest)
        assert scan.warnings == ()


@pytest.mark.parametrize("difference", ["acquisition", "order", "interleaving", "offset"])
def test_splits_repeated_passes(chest, other_chest, tmp_path, difference):
    full = make_dicom_slices(chest, SeriesInstanceUID="2.25.9")
    short = make_dicom_slices(other_chest, SeriesInstanceUID="2.25.9")[3:11]
    for index, dataset in enumerate(full):
        if difference == "order":
            dataset.InstanceNumber += 100
        elif difference != "interleaving":
            dataset.AcquisitionNumber = 2 + index // 4
    for dataset in short if difference == "offset" else []:
        dataset.ImagePositionPatient[2] += 1
    write_datasets(full + short, tmp_path)
    best, second = list_series(tmp_path)
    assert_scans_equal(read_scan(tmp_path, series=best.key), chest)
    np.testing.assert_array_equal(read_scan(tmp_path, series=second.key).hu, other_chest.hu[1:9])


def test_joins_passes_sharing_one_slice(chest, other_chest, tmp_path):
    slices = make_dicom_slices(chest, SeriesInstanceUID="2.25.9", AcquisitionNumber=1)
    repeated = make_dicom_slices(other_chest, SeriesInstanceUID="2.25.9")[5:6]
    set_tags(repeated + slices[6:], AcquisitionNumber=2)
    assert_scans_equal(read_scan(write_datasets(slices + repeated, tmp_path)), chest)


@pytest.mark.parametrize(
    ("tags", "message", "is_ct"),
    [
        (SCOUT, "scout", True),
        (MR, "modality is MR", False),
        (SEG, "No CT", False),
        ({"RescaleType": "MGML"}, "not Hounsfield", False),
        ({"Rows": 50000, "Columns": 50000}, "too large", True),
        ({"Rows": 20}, "damaged", True),
    ],
)
def test_rejects_unusable_dicom(chest, tmp_path, tags, message, is_ct):
    write_dicom_series(chest, tmp_path, **tags)
    for path in (tmp_path, tmp_path / "slice001.dcm"):
        with pytest.raises(ScanError, match=message):
            read_scan(path)
        assert looks_like_ct(path) is is_ct


@pytest.mark.parametrize(("name", "message"), [(".", "empty"), ("missing", "no file or folder")])
def test_rejects_path_without_files(tmp_path, name, message):
    with pytest.raises(ScanError, match=message):
        read_scan(tmp_path / name)
    assert not looks_like_ct(tmp_path / name)


def test_rejects_non_dicom_directory_with_symlink_loop(tmp_path, make_symlink):
    (tmp_path / "notes.txt").write_text("Not a scan.")
    make_symlink(tmp_path / "loop", tmp_path)
    with pytest.raises(ScanError, match="No DICOM"):
        read_scan(tmp_path)
    assert not looks_like_ct(tmp_path)
    assert list_series(tmp_path) == []


def test_real_series_matches_reference_decoder(public_data):
    scan = read_scan(public_data / "dicom" / "ricord")
    assert scan.hu.shape == (62, 512, 512) and scan.warnings == ()
    assert scan.spacing == pytest.approx((5, 0.703125, 0.703125))
    top = dcmread(scan.dicom.frames[-1].path)
    assert scan.positions_mm[0] == top.ImagePositionPatient[2]
    stored = imagecodecs.jpegsof3_decode(get_frame(top.PixelData, 0)).view(np.int16)
    np.testing.assert_array_equal(scan.hu[0], np.where(stored == -2000, 0, stored) - 1024)
