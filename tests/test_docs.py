"""Run the manual's examples, and check that the members that it lists exist."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from pacs.orthanc import make_chest_study, run_orthanc
from scan.builders import reorient_scan, write_dicom_series, write_nifti

from napari_covid_severity import ModelError, Result, Scan, SupportSet
from napari_covid_severity.cli import build_parser
from napari_covid_severity.scan.sample import synthetic_scan
from napari_covid_severity.staging.classifier import find_densenet_weights

ROOT = Path(__file__).parents[1]
PAGES = {
    path.name: path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
}


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


PYTHON_PAGES = [page for page in PAGES if find_code_blocks(page, "python") and page != "pacs.md"]


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    scan = synthetic_scan((48, 192, 208), marked=False)
    for name, date in (("march", "20210304"), ("april", "20210402"), ("study", "20210304")):
        write_dicom_series(scan, directory / name, PatientID="12345", StudyDate=date)
    write_dicom_series(scan, directory / "studies/first")
    write_nifti(directory / "scan.nii.gz", *reorient_scan(scan, "RAS"))
    return directory


@pytest.fixture
def run_examples(example_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(example_directory, tmp_path / "work"))
    return lambda code: exec(code, {})


@pytest.mark.slow
@pytest.mark.parametrize("page", PYTHON_PAGES)
def test_python_examples_run(page, run_examples):
    if page == "staging.md":
        try:
            find_densenet_weights(None)
        except ModelError as error:
            pytest.skip(str(error))
    run_examples("\n".join(find_code_blocks(page, "python")))


@pytest.mark.slow
def test_pacs_example_runs_on_local_server(run_examples, require_program, tmp_path, monkeypatch):
    require_program("Orthanc")
    monkeypatch.setenv("COVID_SEVERITY_WARD_PASSWORD", "test-password")
    with run_orthanc(tmp_path) as orthanc:
        first, *_ = orthanc.store_datasets(
            make_chest_study(PatientID="12345", StudyDate="20210304")
        )
        (code,) = find_code_blocks("pacs.md", "python")
        run_examples(re.sub(r"https?://[^\"]+", orthanc.web_url, code))
        assert orthanc.get_results(first.StudyInstanceUID)


def test_documented_commands_parse():
    lines = [
        line
        for page in PAGES
        for block in find_code_blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
        if line.startswith("covid-severity") and "$data" not in line
    ]
    assert len(lines) > 20
    for line in lines:
        assert build_parser().parse_args(shlex.split(line, comments=True)[1:]).run, line


@pytest.mark.parametrize(
    ("page", "heading", "owner"),
    [
        ("reference.md", "`Result`", Result),
        ("reference.md", "`SupportSet(path=None)`", SupportSet),
        ("files.md", "Member", Scan),
    ],
)
def test_listed_members_exist(page, heading, owner, graded):
    table = PAGES[page].partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    cells = " ".join(line.split("|")[1] for line in table.splitlines()[2:])
    names = re.findall(r"`(?:SupportSet\.)?([a-z_]+)", cells)
    instance = {Result: graded, Scan: graded.scan}.get(owner, owner)
    assert len(names) > 5
    assert [name for name in names if not hasattr(instance, name)] == []
