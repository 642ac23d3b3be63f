import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from napari_covid_severity.cohort.list_file import read_list_file
from napari_covid_severity.scan import ScanError
from napari_covid_severity.scan.readers import table
from napari_covid_severity.training.data.sources import read_cases


@pytest.mark.parametrize("heading", ["Image", "CT", "scans", "File path", "source", "folder"])
def test_path_heading_synonyms(tmp_path, heading):
    (tmp_path / "a.nii").touch()
    # Of several columns with a path heading, the one that names existing files is used.
    (path := tmp_path / "t.csv").write_text(f"file,patient,{heading}\nA/17,1,a.nii\n")
    assert read_list_file(path)[0].source == read_cases(path)[0].path == tmp_path / "a.nii"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
@given(name=st.text("aZ éüßÄÖñøœ€\u2019", max_size=6))
def test_decodes_excel_encodings(tmp_path_factory, encoding, name):
    (path := tmp_path_factory.getbasetemp() / "t.csv").write_bytes(
        f"path\r\nx{name}.nii\r\n".encode(encoding)
    )
    if encoding == "cp1252" and not name.isascii() and _is_utf_8(path.read_bytes()):
        return  # the encoding is ambiguous
    assert table.read_text(path) == f"path\nx{name}.nii\n"


def _is_utf_8(data):
    return data.decode(errors="ignore").encode() == data


@pytest.fixture
def workbook_path(tmp_path):
    """A workbook whose second sheet has a table, below a title and beside an empty column."""
    (tmp_path / "Weiß.nii").touch()
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet()
    for row in (["Ward 4"], [], ["Scan", "Patient", "Percent", "Series"], ["Weiß.nii", 7, 12.5, 3]):
        sheet.append([None, *row])
    book.save(path := tmp_path / "t.xlsx")
    return path


def test_finds_table_in_workbook(workbook_path):
    [case], [entry] = read_cases(workbook_path), read_list_file(workbook_path)
    assert (case.path.name, case.patient, case.percent) == ("Weiß.nii", "7", 12.5)
    assert (entry.source, entry.series) == (case.path, "3")


def test_rejects_tables_on_multiple_sheets(workbook_path):
    book = openpyxl.load_workbook(workbook_path)
    book.copy_worksheet(book.worksheets[1])
    book.save(workbook_path)
    with pytest.raises(ScanError, match="several sheets"):
        read_list_file(workbook_path)


def test_rejects_oversized_table(workbook_path, monkeypatch):
    monkeypatch.setattr(table, "MAX_TABLE_BYTES", 1000)
    with pytest.raises(ScanError, match="too large"):
        read_list_file(workbook_path)


def test_reads_single_column_workbook(tmp_path):
    (tmp_path / "a, 'b'.nii").touch()
    book = openpyxl.Workbook()
    book.active["B2"], book.active["B3"] = "Path", "a, 'b'.nii"
    book.save(tmp_path / "t.xlsx")
    assert [entry.source.name for entry in read_list_file(tmp_path / "t.xlsx")] == ["a, 'b'.nii"]
