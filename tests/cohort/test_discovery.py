"""Discovery of scans in list files and directory trees."""

import numpy as np
import pytest
from export.factories import make_box_chest
from PIL import Image
from scan.builders import make_dicom_slices, make_phantom, write_datasets
from scan.itk_files import write_itk

from napari_covid_severity.cohort.discovery import find_scans
from napari_covid_severity.cohort.entries import CohortEntry, compute_change_token
from napari_covid_severity.scan import ScanError, read_scan

SCAN_NAMES = ["scans/Doe, J.nii", "scans/é; b.nii"]


@pytest.fixture
def parse_list(tmp_path):
    (tmp_path / "scans").mkdir()
    for name in SCAN_NAMES:
        (tmp_path / name).touch()

    def parse_content(content):
        path = tmp_path / "list.csv"
        path.write_bytes(
            content if isinstance(content, bytes) else content.format(*SCAN_NAMES).encode()
        )
        return find_scans([path], tmp_path / "out")

    return parse_content


@pytest.mark.parametrize(
    "content",
    [
        "{0}\n{1}",
        "\ufeff {0} \r\n\r\n# a note\r\n{1}\r\n{0}\r\n",
        'My study\n\nScans\n"{0}"\n"{1}"\n',
        '{0};;\n"{1}";;\n;;\n',
        'id,Path\n1,"{0}"\n,\n2,{1}\n',
        'sep=;\nStudy of 2021;\n;\n FILE NAME ;Age\n{0};50,5\n"{1}";61\n',
        "scan\tpath\nA\t{0}\nB\t{1}\n",
        '```csv\npath,series\n,-\n"{0}",NA\nscans/e\u0301; b.nii,\nTotal,2\n```\n',
        "```\n{0}\n{1}\n```\n",
    ],
)
def test_list_formats(parse_list, tmp_path, content):
    assert parse_list(content) == [CohortEntry(tmp_path / name) for name in SCAN_NAMES]


def test_optional_columns(parse_list, tmp_path):
    entries = parse_list("path|Series|Lobes\n{0}|3.0|l.nii\n")
    assert entries == [CohortEntry(tmp_path / SCAN_NAMES[0], "3", tmp_path / "l.nii")]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (bytes(range(256)), "not a table"),
        (b"PK\3\4 and no more", "workbook is damaged"),
        ("", "no scan that exists"),
        ("id\twhere\n1\t{0}\n", "headed 'path'"),
        ("id,path\n1,{1}\n2,\n", "Line 3 .* no path"),
        ("id,path\n1,{0}\n", "Line 2 .* more cells"),
        ('id,path\n1,"{0}\n2,{1}\n', "quotation"),
        ("path,Path\n{1},{1}\n", "two columns"),
    ],
)
def test_invalid_list_is_rejected(parse_list, content, expected):
    with pytest.raises(ScanError, match=expected):
        parse_list(content)


def test_one_entry_per_study(tmp_path, make_symlink):
    def write_series(directory, study, prefix="slice", **tags):
        datasets = make_dicom_slices(make_box_chest(), StudyInstanceUID=f"2.25.{study}", **tags)[:9]
        write_datasets(datasets, tmp_path / directory, prefix)

    write_series("a/first/thin", 1)
    write_series("a/first/thick", 1)
    write_series("a/first/scout", 1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series("a/second/thin", 2)
    write_series("b", 1)
    write_series("mixed", 3, "x")
    write_series("mixed", 4, "y", PatientID="Y")
    write_series("site/mr", 5, Modality="MR")
    write_series("site/one", 6)
    write_series("site/two", 7)
    for name in ("b/preview.jpg", "c/p.hdr", "c/p.img", "d.zip", "notes.txt", "out/results/x.nii"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).touch()
    (tmp_path / "empty").mkdir()
    make_symlink(tmp_path / "a/loop", tmp_path)
    entries = find_scans([tmp_path], tmp_path / "out/results")
    assert [entry.source.relative_to(tmp_path).as_posix() for entry in entries] == [
        *("a/first", "a/second/thin", "b", "c/p.hdr", "d.zip", "empty"),
        *("mixed/x000.dcm", "mixed/y000.dcm", "site/mr", "site/one", "site/two"),
    ]
    assert read_scan(entries[7].source).exam.patient_id == "Y"


def test_list_paths_ignore_working_directory(parse_list, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/other.nii").touch()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert parse_list("{0}\nother.nii")[1] == CohortEntry(tmp_path / "other.nii")


def test_every_candidate_scan_is_an_entry(tmp_path):
    chest = make_phantom()
    for name in ("a.nhdr", "b.mhd", "c.mha"):
        write_itk(tmp_path / name, chest.hu, chest.affine)
    file_names = ["d.npy", "e.tar.gz", "f.rar", "g.tif", "h.mnc", "lost.raw", "video.mp4"]
    for name in (*file_names, "report.pdf", "notes.txt"):
        (tmp_path / name).touch()
    noise = np.random.default_rng(0).integers(0, 2000, (8, 40, 40))
    for directory, planes in {"stack": chest.hu + 1024, "unrelated": noise}.items():
        (tmp_path / directory).mkdir()
        for number, plane in enumerate(planes):
            Image.fromarray(plane.astype("u2")).save(tmp_path / directory / f"{number}.png")
    names = [entry.source.name for entry in find_scans([tmp_path], tmp_path / "out")]
    assert names == [
        *("a.nhdr", "b.mhd", "c.mha", *file_names[:-1], "stack"),
        *(f"{number}.png" for number in range(8)),
        "video.mp4",
    ]


def test_change_token_covers_detached_data(tmp_path):
    chest = make_phantom()
    write_itk(tmp_path / "b.mhd", chest.hu, chest.affine)
    token = compute_change_token(tmp_path / "b.mhd", tmp_path / "out")
    (tmp_path / "b.raw").write_bytes(b"other voxels")
    assert compute_change_token(tmp_path / "b.mhd", tmp_path / "out") != token
