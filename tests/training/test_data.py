import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from scan.builders import make_phantom, write_nifti
from scan.itk_files import write_itk

from napari_covid_severity import SupportSet, analyse, read_scan
from napari_covid_severity.classification.grades import GRADES
from napari_covid_severity.model.loading import load_model
from napari_covid_severity.staging.stages import STAGES
from napari_covid_severity.training.data.case import Case, DataError
from napari_covid_severity.training.data.classes import get_class_index
from napari_covid_severity.training.data.slices import (
    CaseReader,
    read_ground_truth_mask,
    select_slices,
)
from napari_covid_severity.training.data.sources import read_cases
from napari_covid_severity.training.data.splits import (
    Split,
    get_patients,
    hold_out_patients,
    partition_by_rule,
)

CLEAN_TABLE = "image,patient,percent\nin/a.png,7,12.5\nin/b.png,p2,0\n"


@pytest.fixture
def read_table(tmp_path):
    (tmp_path / "in").mkdir()
    for name in "ab":
        (tmp_path / "in" / f"{name}.png").touch()

    def read(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return read_cases(tmp_path / "labels.csv")

    return read


@pytest.fixture
def reader():
    return CaseReader(load_model(), lung_window=True, slices_per_scan=3)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffImage;Patient ID;Percent\r\nin\\a.png;007;12,5\r\nin\\b.png;P2;0\r\n",
        "Ward 4\n\n,,\nFILE\tpatient\tpercent\nin/b.png\tp2 \t0%\n\t\t\nin/a.png\t7.0\t12.5 %",
        'sep=,\nnote,percent,scan,patient,\n"a, b","12,5",in/a.png,7,\n,0,in/b.png,p2\n',
    ],
)
def test_spreadsheet_dialects(read_table, text):
    expected = read_table(CLEAN_TABLE)
    rows = [(case.path.name, case.patient, case.percent) for case in expected]
    assert rows == [("a.png", "7", 12.5), ("b.png", "p2", 0)]
    assert read_table(text) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("patient", "who", "headings with 'patient'"),
        ("12.5", "12,5", "Line 2 .* more cells"),
        ("12.5", "120", "line 2: expected a percent"),
        ("12.5", "0.125", "not as 0.25"),
        ("p2", "", "line 3: the patient is empty"),
        ("b.png", "c.png", "line 3: there is no scan at .*c.png"),
        ("b.png", "a.png", "listed twice"),
        ("percent", "subject", "two columns headed patient"),
    ],
)
def test_invalid_table(read_table, old, new, message):
    with pytest.raises(DataError, match=message):
        read_table(CLEAN_TABLE.replace(old, new), "cp1252")


def test_table_resolves_ambiguous_scan(chest, tmp_path, reader):
    hu = chest(0.38, 8)[0]
    write_nifti(tmp_path / "a.nii", hu[..., ::-1] + 1024, np.eye(4))
    (table := tmp_path / "a.csv").write_text("scan,patient\na.nii,1")
    with pytest.raises(DataError, match="table's 'orientation' column"):
        reader.load_scan(read_cases(table)[0])
    table.write_text("scan,patient,orientation,intercept\na.nii,1,IPR,-1024")
    assert np.array_equal(reader.load_scan(read_cases(table)[0]).hu, hu)


def test_class_directories_accept_any_format(tmp_path):
    phantom = make_phantom()
    (directory := tmp_path / "CT-1").mkdir()
    write_itk(directory / "ann.mhd", phantom.hu, phantom.affine)
    tifffile.imwrite(directory / "bob_1.tif", phantom.hu)
    tifffile.imwrite(directory / "cy_1.tif", phantom.hu[0])
    (directory / "di.npy").touch()
    assert [case.patient for case in read_cases(tmp_path)] == ["ann", "bob_1", "cy", "di"]


@pytest.mark.parametrize(
    ("classes", "label", "expected"),
    [
        *((GRADES, label, 2) for label in ("ct 2", "CT_2", "2", "2.0")),
        (STAGES, "Early", 1),
        (["CT-0", "CT-4"], "CT-1", None),
    ],
)
def test_label_to_class(classes, label, expected):
    assert get_class_index(Case(Path("a"), "p", label), classes) == expected


def test_percent_to_stage():
    cases = [Case(Path("a"), "p", percent=percent) for percent in (0, 25, 26, 50, 51, 90)]
    assert [get_class_index(case, STAGES) for case in cases] == [0, 1, 2, 2, 3, 3]


def test_unknown_label():
    with pytest.raises(DataError, match="labelled 'CT-5'"):
        get_class_index(Case(Path("a"), "p", "CT-5"), GRADES)


def test_patients_from_class_directories(tmp_path):
    names = ["ct0/7_1.png", "ct0/007_2.png", "ct0/.hidden.png", "ct1/a.b.nii.gz", "ct1/Ann/1.jpg"]
    for name in [*names, "ct1/Ann/2.jpg", "ct2/bob/series/IM1", "ct2/notes.txt"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert [(case.label, case.patient, case.path.name) for case in read_cases(tmp_path)] == [
        ("ct0", "7", "007_2.png"),
        ("ct0", "7", "7_1.png"),
        ("ct1", "ann", "1.jpg"),
        ("ct1", "ann", "2.jpg"),
        ("ct1", "a.b", "a.b.nii.gz"),
        ("ct2", "bob", "bob"),
    ]


def test_slice_without_patient(tmp_path):
    (tmp_path / "ct0").mkdir()
    (tmp_path / "ct0" / "0001.png").touch()
    with pytest.raises(DataError, match="whose slice"):
        read_cases(tmp_path)


@pytest.mark.slow
def test_mosmed_selects_most_involved_slices(public_data, tmp_path, reader):
    for source, target in {
        "lidc0001_ct": "studies/CT-0/study_0001",
        "radiopaedia10-2_ct": "studies/CT-1/study_0255",
        "radiopaedia10-2_lesion": "masks/study_0255_mask",
        "radiopaedia36-8_ct": "studies/CT-2/study_0939",
    }.items():
        (tmp_path / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(public_data / "volumes" / f"{source}.nii.gz", tmp_path / f"{target}.nii.gz")
    healthy, masked, unmasked = cases = read_cases(tmp_path)
    assert [bool(case.lesion) for case in cases] == [False, True, False]
    assert [labelled.label for labelled in reader.iter_slices([healthy], GRADES)] == [0, 0, 0]
    for case, name, rank in ((masked, "radiopaedia10-2", 4), (unmasked, "radiopaedia36-8", 15)):
        scan = read_scan(case.path, lung_window=True)
        lesions = read_ground_truth_mask(public_data / "volumes" / f"{name}_lesion.nii.gz", scan)
        most_involved = scan.hu[np.argsort(-np.count_nonzero(lesions, axis=(1, 2)))[:rank]]
        selected = [labelled.image.hu for labelled in reader.iter_slices([case], GRADES)]
        assert [(most_involved == hu).all(axis=(1, 2)).any() for hu in selected] == [True] * 3


def test_selection_skips_uninformative_slices():
    lung, lesion = np.array([0, 5, 80, 100, 100, 90, 5]), np.array([0, 5, 0, 2, 4, 3, 5])
    assert select_slices(lung, lesion, 2).tolist() == [4, 5]
    assert select_slices(lung, lesion, 15).tolist() == [3, 4, 5]
    assert select_slices(lung, None, 15).tolist() == [2, 3, 4, 5]


def test_support_set_is_never_split(tmp_path, chest, reader):
    support, hu = SupportSet(tmp_path / "site.sqlite"), chest(0, 0)[0]
    for index in range(5, 10):
        support.add(hu[index], "CT-3")
    remaining, held_out = hold_out_patients(read_cases(support.path), 0.9, seed=0)
    assert (len(remaining), held_out) == (5, [])
    assert {labelled.image.hu.tobytes() for labelled in reader.iter_slices(remaining, GRADES)} == {
        plane.tobytes() for plane in hu[5:10]
    }


def test_split_is_stratified_by_patient(slice_table):
    cases = read_cases(slice_table)
    remaining, held_out = hold_out_patients(cases, 0.25, seed=1)
    assert not get_patients(remaining) & get_patients(held_out)
    assert sorted(case.label for case in held_out[::4]) == ["CT-0", "CT-1", "CT-2", "CT-4"]


def test_split_is_seeded(slice_table):
    cases = read_cases(slice_table)
    first, repeated, other = (hold_out_patients(cases, 0.25, seed)[1] for seed in (1, 1, 2))
    assert first == repeated != other


def test_patient_in_two_splits(read_table):
    cases = read_table("image,patient,fold\nin/a.png,07,1\nin/b.png,7,2")
    rest, test = partition_by_rule(cases, "Fold=2")
    with pytest.raises(DataError, match="both the train and the test data: 7"):
        Split(rest, [], test)


def test_unknown_fold(slice_table):
    with pytest.raises(DataError, match="No case has the fold 9"):
        partition_by_rule(read_cases(slice_table), "fold=9")


def test_duplicate_slice_across_patients(slice_table, tmp_path, reader):
    first = read_cases(slice_table)[0]
    copy = Case(shutil.copy(first.path, tmp_path / "copy.png"), "another", "CT-0")
    with pytest.raises(DataError, match="same slice under two patients"):
        reader.load_preprocessed([first, copy], GRADES)


def test_slice_embedding_matches_analysis(chest, save_volume, tmp_path, reader):
    path = save_volume(tmp_path / "a.nii", chest(0.38, 8)[0])
    examples = reader.compute_embeddings([Case(path, "a", "CT-2", slice=9)], GRADES, load_model())
    expected = analyse(read_scan(path)).predictions.embeddings[9]
    assert expected[0] > 1
    np.testing.assert_allclose(examples.inputs[0], expected, atol=1e-4)


def test_true_axes_column(chest, save_volume, tmp_path, reader):
    hu = chest(0.38, 8)[0]
    save_volume(tmp_path / "a.nii", hu[:, ::-1, ::-1])
    (tmp_path / "a.csv").write_text("scan,patient,grade,True axes\na.nii,1,2,IAR")
    assert np.array_equal(reader.load_scan(read_cases(tmp_path / "a.csv")[0]).hu, hu)
