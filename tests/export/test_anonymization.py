"""Anonymous output contains no identifiers, paths or free text."""

import pickle

import pytest
from export.factories import (
    make_box_chest,
    make_chest,
    make_dated_scan,
    make_known_result,
    read_pdf_text,
    read_result_record,
    run_cli,
    save_nifti,
    sign_report,
    write_identifying_study,
)
from pypdf import PdfReader
from scan.builders import write_dicom_series

from napari_covid_severity import (
    ExportError,
    FollowUp,
    ScanError,
    findings_paragraph,
    grade_cohort,
    read_scan,
    with_report,
    write_folder,
    write_follow_up,
)
from napari_covid_severity.cli import main
from napari_covid_severity.export.naming import derive_output_name
from napari_covid_severity.export.pdf.report import write_report
from napari_covid_severity.job import Job


def read_output_text(directory):
    """Concatenate the text of every CSV, JSON and PDF file under `directory`."""
    texts = [path.read_text("utf-8") for path in directory.rglob("*.[cj]s*")]
    return " ".join([*texts, *map(read_pdf_text, directory.rglob("*.pdf"))])


@pytest.mark.parametrize(
    "command",
    ["grade {0} --regions --export pdf", "grade --cohort {0} --export pdf", "compare {0} {0}"],
)
@pytest.mark.slow
def test_command_redacts_series_description(command, tmp_path, capsys):
    study, output_directory = write_identifying_study(tmp_path / "ct"), tmp_path / "out"
    arguments = [token.format(study) for token in command.split()]
    assert main([*arguments, "--out", str(output_directory), "--anonymous"]) == 0
    output = str(capsys.readouterr()) + read_output_text(output_directory)
    assert "Opened: Series 1: 12 axial slices" in output
    assert not any(identifier in output for identifier in ("Zebedee", "1950-", "ACC77"))


@pytest.mark.slow
def test_command_redacts_paths(tmp_path, capsys):
    scan = write_dicom_series(make_chest(), tmp_path / "Ivanov")
    options = "--anonymous", "--out", tmp_path / "out", "--export", "pdf"
    status, records, stderr = run_cli(capsys, "grade", scan, scan / "missing.nii", *options)
    assert (status, ["error" in record for record in records]) == (1, [False, True])
    assert len(list(tmp_path.glob("out/*/report.pdf"))) == 1
    reading_failure = run_cli(capsys, "grade", scan, "--reading", scan / "x.reading", *options)
    assert "no reading" in str(reading_failure)
    output = str([records, stderr, reading_failure, read_output_text(tmp_path / "out")])
    assert not any(identifier in output for identifier in ("Ivanov", "Invented", "MADE-UP"))


def test_redaction_does_not_modify_result(tmp_path):
    result = make_known_result(read_scan(write_identifying_study(tmp_path / "ct")))
    follow_up, directory = FollowUp([result, result]), tmp_path / "out"
    assert "Opened: Series 1: Zebedee 1950-01-02 ACC77, 12 axial" in str(follow_up.warnings)
    write_folder(pickle.loads(pickle.dumps(result)), directory, ["pdf"], anonymous=True)
    write_follow_up(follow_up, directory, anonymous=True)
    assert "Zebedee" not in read_output_text(directory) + findings_paragraph(result, anonymous=True)
    assert "Zebedee" in findings_paragraph(result)


def test_reports_omit_patient_identifiers(tmp_path):
    results = [make_known_result(make_dated_scan(date)) for date in ("20210304", "20210311")]
    write_report(results[0], tmp_path / "report.pdf", anonymous=True)
    directory = write_follow_up(FollowUp(results), tmp_path, anonymous=True)
    paths = tmp_path.rglob("*.pdf")
    texts = [read_pdf_text(path) + str(PdfReader(path).metadata) for path in paths]
    texts += [(directory / "follow-up.json").read_text(), findings_paragraph(results[0])]
    assert len(texts) == 4
    for identifier in ("Müller", "ID-4711", "2021-03", "202103", "Smith"):
        assert identifier not in " ".join(texts)


@pytest.mark.parametrize("status", ["signed", "preliminary"])
def test_reports_keep_status_without_free_text(status, tmp_path):
    result = make_known_result(read_scan(save_nifti(tmp_path / "ct.nii", make_box_chest().hu)))
    result = sign_report(result, "Dr Zebedee", impression="Mr Zebedee is ill.")
    result = result if status == "signed" else with_report(result, impression="Zebedee is well.")
    directory = write_folder(result, tmp_path / "out", ["pdf"], anonymous=True)
    write_follow_up(FollowUp([result, result]), tmp_path / "out", anonymous=True)
    report = read_result_record(directory)["report"]
    assert (report["status"], report["co_rads"]) == (status, 5)
    assert status in read_pdf_text(directory / "report.pdf").lower()
    assert len([*tmp_path.rglob("*.pdf"), *tmp_path.rglob("*.json")]) == 4
    output = read_output_text(tmp_path / "out")
    assert not any(identifier in output for identifier in ("Zebedee", "2021"))


@pytest.mark.parametrize(
    ("tags", "series", "expected"),
    [
        ({}, "9", "no such series"),
        ({"PatientID": "OTHER", "SeriesNumber": 7}, None, "several patients"),
        ({"RescaleType": "Zebedee"}, None, "not Hounsfield"),
    ],
)
def test_errors_redact_header_text(tags, series, expected, tmp_path):
    write_dicom_series(make_chest(), tmp_path, **tags)
    if "RescaleType" not in tags:
        write_identifying_study(tmp_path)
    with pytest.raises(ScanError, match="Zebedee") as exception_info:
        read_scan(tmp_path, series=series)
    message = Job(anonymous=True).describe_error(pickle.loads(pickle.dumps(exception_info.value)))
    assert expected in message
    assert "Zebedee" not in message


def test_pydicom_warnings_are_suppressed(tmp_path, capsys, recwarn):
    source = write_dicom_series(make_chest(), tmp_path, SpecificCharacterSet="ISO_IR 100")
    for path in source.iterdir():
        path.write_bytes(path.read_bytes().replace(b"ISO_IR 100", b"ZEBEDEE 10"))
    assert run_cli(capsys, "grade", tmp_path, "--anonymous")[0] == 0
    assert not any("ZEBEDEE" in str(warning.message) for warning in recwarn)
    read_scan(tmp_path)
    assert any("ZEBEDEE" in str(warning.message) for warning in recwarn)


def test_anonymous_dicom_rejected_before_writing(result, tmp_path):
    source, output_directory = write_dicom_series(make_chest(), tmp_path / "ct"), tmp_path / "out"
    with pytest.raises(ExportError, match="cannot be anonymous"):
        write_folder(result, output_directory, ["pdf", "dicom"], anonymous=True)
    with pytest.raises(ExportError, match="cannot be anonymous"):
        grade_cohort(source, output_directory, exports=["dicom"], anonymous=True)
    assert not output_directory.exists()


def test_unreadable_secret_is_not_replaced(home, make_symlink):
    secret_path = home / "alias.secret"
    make_symlink(secret_path, secret_path)  # a symlink loop is unreadable even for root
    with pytest.raises(OSError):
        derive_output_name("scan.nii", None, anonymous=True)
    assert secret_path.is_symlink()
