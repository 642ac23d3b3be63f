"""The worklist in the viewer.

A reading session is a chain of class-scoped fixtures. Each performs one step and returns what it
observed, so the tests do not depend on their order.
"""

import gc
import logging
import shutil
import weakref
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import pytest
from qtpy.QtCore import Qt
from qtpy.QtGui import QCursor, QKeySequence
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QComboBox
from worklist.patients import write_patient

from napari_covid_severity.job import Job
from napari_covid_severity.signing import sign
from napari_covid_severity.worklist import Worklist

pytestmark = [pytest.mark.viewer, pytest.mark.slow]


@pytest.fixture
def home():
    """Keep the data directory of `class_driver`, instead of a new one for each test."""


@pytest.fixture(scope="class")
def driver(class_driver):
    return class_driver


@pytest.fixture(scope="class")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("scans")


def get_panel(driver):
    return driver.widget.open_panel.worklist_panel


def get_column(driver, heading):
    model = get_panel(driver).table_panel.table.model()
    headings = [
        model.headerData(i, Qt.Orientation.Horizontal, 0) for i in range(model.columnCount())
    ]
    return [model.index(row, headings.index(heading)).data() for row in range(model.rowCount())]


def get_names(driver):
    return [name.removeprefix("Invented ") for name in get_column(driver, "Patient")]


def get_selected_names(driver):
    rows = get_panel(driver).table_panel.table.selected_items
    return [row.patient.removeprefix("Invented ") for row in rows]


def click_row(driver, name):
    table = get_panel(driver).table_panel.table
    cell = table.visualRect(table.model().index(get_names(driver).index(name), 0))
    QTest.mouseClick(table.viewport(), Qt.MouseButton.LeftButton, pos=cell.center())


def load_rows():
    return {row.patient.removeprefix("Invented "): row for row in Worklist().rows()}


def get_open_titles(driver):
    driver.wait_until_idle()
    return [session.layer.name for session in driver.controller.session_manager.sessions]


@pytest.fixture(scope="class")
def log_records():
    handler = BufferingHandler(capacity=10**6)
    logging.root.addHandler(handler)
    yield handler.buffer
    logging.root.removeHandler(handler)


@pytest.fixture(scope="class")
def graded_list(driver, root, log_records):
    for name, fraction in (("Ada", 0.08), ("Bea", 0.65), ("Cy", 0.38)):
        write_patient(root / "day" / name, name, fraction)
    (root / "day/cut.nii").write_text("truncated")
    QCursor.setPos(0, 0)
    driver.open_scan(root / "day")
    driver.wait_until(get_panel(driver).dialog.isVisible)
    driver.wait_until(lambda: "Waiting" not in get_column(driver, "Grade"))
    return SimpleNamespace(
        names=get_names(driver),
        grades=get_column(driver, "Grade"),
        percents=get_column(driver, "Involved %"),
        expected_result=Job().run(root / "day/Cy").result,
    )


@pytest.fixture(scope="class")
def first_scan(driver, graded_list):
    """Search for Bea, open her scan from the keyboard, and overrule its grade."""
    panel = get_panel(driver)
    QTest.keyClicks(panel.table_panel.search_field.native, "bea 2021")
    matches = get_names(driver)
    QTest.keyClick(panel.table_panel.table, Qt.Key.Key_Down)
    QTest.keyClick(panel.table_panel.table, Qt.Key.Key_Return)
    panel.table_panel.search_field.value = ""
    titles = get_open_titles(driver)
    driver.session.set_reader_grade("CT-0")
    driver.wait_until(lambda: load_rows()["Bea"].grade == "CT-0")
    driver.wait_until(lambda: load_rows()["Bea"].state != "unread")  # a separate write
    return SimpleNamespace(
        matches=matches,
        titles=titles,
        position=panel.position_label.value,
        is_dialog_visible=panel.dialog.isVisible(),
        row=load_rows()["Bea"],
        reference=weakref.ref(driver.session.scan),
    )


@pytest.fixture(scope="class")
def failed_scan(driver, first_scan):
    driver.press_keys(".")
    return SimpleNamespace(titles=get_open_titles(driver), messages=driver.pop_messages())


@pytest.fixture(scope="class")
def prefetched_scan(driver, root, failed_scan):
    panel = get_panel(driver)
    driver.wait_until(lambda: panel.grader.is_prefetched(panel.model.queue.next))
    for path in (root / "day/Cy").glob("*.*"):
        path.write_bytes(b"")  # only the prefetched copy can now be displayed
    driver.press_keys(".")
    return SimpleNamespace(
        titles=get_open_titles(driver),
        percents=driver.result.involvement_percent,
        lesion_count=driver.viewer.layers["Lesions"].data.sum(),
    )


@pytest.fixture(scope="class")
def visited_titles(driver, root, prefetched_scan):
    """Add a row as the listener would, then press Next, Next, Previous and Next."""
    Worklist().add(Job().run(write_patient(root / "received", "Dot", 0.9)))
    driver.wait_until(lambda: get_panel(driver).position_label.value == "3 of 5")
    titles = []
    for key in "..,.":
        driver.press_keys(key)
        titles.append(get_open_titles(driver))
    return titles


@pytest.fixture(scope="class")
def end_of_list(driver, visited_titles):
    """Sign the last scan, press Next, and close the scan."""
    driver.session.set_report(sign(driver.result, "A. Roe").opinion.report)
    driver.wait_until(lambda: load_rows()["Ada"].signed)
    driver.wait_until(lambda: get_panel(driver).toggle_button.text == "Worklist (1)")
    driver.press_keys(".")
    messages = driver.pop_messages()
    driver.press_keys("Ctrl+Shift+W")
    return SimpleNamespace(messages=messages, titles=get_open_titles(driver))


class TestReadingSession:
    def test_rows_sorted_by_urgency(self, graded_list):
        assert graded_list.names == ["cut.nii", "Bea", "Cy", "Ada"]

    def test_grades_match_job(self, graded_list):
        expected = graded_list.expected_result
        assert graded_list.grades[0::2] == ["Error", expected.grade]
        assert graded_list.percents[2] == f"{expected.involvement_percent['both']:.1f}"

    def test_search_filters_rows(self, first_scan):
        assert first_scan.matches == ["Bea"]

    def test_enter_opens_row(self, first_scan):
        assert first_scan.titles == ["Invented Bea · 2021-03-04"]
        assert (first_scan.position, first_scan.is_dialog_visible) == ("1 of 4", False)

    def test_reader_grade_updates_row(self, first_scan):
        assert (first_scan.row.grade, first_scan.row.state) == ("CT-0", "read")

    def test_failed_scan_closes_previous(self, failed_scan):
        assert failed_scan.titles == []
        assert failed_scan.messages[0].startswith("cut.nii: ")

    def test_next_scan_is_prefetched(self, graded_list, prefetched_scan):
        assert prefetched_scan.titles == ["Invented Cy · 2021-03-04"]
        assert prefetched_scan.percents == graded_list.expected_result.involvement_percent
        assert prefetched_scan.lesion_count == graded_list.expected_result.lesions.sum()

    def test_new_row_joins_queue(self, visited_titles):
        names = "Dot", "Ada", "Dot", "Ada"
        assert visited_titles == [[f"Invented {name} · 2021-03-04"] for name in names]

    def test_last_scan_reports_unread(self, end_of_list):
        assert "Still unread" in end_of_list.messages[0]

    def test_closing_frees_scans(self, first_scan, end_of_list):
        assert end_of_list.titles == []
        gc.collect()
        assert first_scan.reference() is None

    def test_states_survive_reopening(self, driver, end_of_list):
        driver.reopen_widget()
        panel = get_panel(driver)
        driver.wait_until(lambda: panel.model.queue.rows)
        driver.press_keys("Ctrl+L")
        assert get_names(driver) == ["cut.nii", "Dot", "Cy", "Bea", "Ada"]
        assert get_column(driver, "State") == ["unread", "read", "read", "read", "signed"]
        driver.wait_until(panel.dialog.isActiveWindow)
        QTest.keySequence(panel.table_panel.table, QKeySequence("Ctrl+L"))
        assert not panel.dialog.isVisible()

    def test_log_omits_patient_names(self, end_of_list, log_records):
        assert "Invented" not in "".join(map(logging.Formatter().format, log_records))


class TestTable:
    @pytest.fixture
    def table_panel(self, driver, tmp_path):
        """A worklist of Bea and Ada, whose files are in `tmp_path / "drive"`."""
        for name, fraction in (("Ada", 0.08), ("Bea", 0.65)):
            Worklist().add(Job().run(write_patient(tmp_path / "drive" / name, name, fraction)))
        QCursor.setPos(0, 0)
        get_panel(driver).show_dialog()
        driver.wait_until(lambda: get_names(driver) == ["Bea", "Ada"])
        yield get_panel(driver).table_panel
        Worklist().remove_rows(row.number for row in Worklist().rows())
        driver.reopen_widget()

    def test_sorting_waits_for_pointer(self, driver, table_panel, tmp_path):
        table = table_panel.table
        assert get_selected_names(driver) == ["Bea"]
        click_row(driver, "Ada")
        QCursor.setPos(table.mapToGlobal(table.rect().center()))
        driver.wait_until(table.underMouse)
        Worklist().add(Job().run(write_patient(tmp_path / "received", "Dot", 0.9)))
        driver.wait_until(lambda: get_names(driver) == ["Bea", "Ada", "Dot"])
        driver.wait_until(lambda: get_names(driver) == ["Dot", "Bea", "Ada"])  # after the delay
        assert get_selected_names(driver) == ["Ada"]

    def test_missing_drive_is_transient(self, driver, table_panel, tmp_path):
        click_row(driver, "Ada")
        moved_drive = (tmp_path / "drive").rename(tmp_path / "unplugged")
        driver.click(table_panel.regrade_button)
        driver.wait_until(lambda: "2 not found" in table_panel.summary_label.value)
        assert get_column(driver, "Grade")[0] == "Error"
        assert load_rows()["Ada"].error == ""
        moved_drive.rename(tmp_path / "drive")
        get_panel(driver).model.check_sources()
        driver.wait_until(lambda: load_rows()["Ada"].grade and get_names(driver) == ["Bea", "Ada"])

    def test_crash_fails_one_row(self, driver, table_panel):
        grader, row_number = get_panel(driver).grader, load_rows()["Bea"].number

        def terminate_worker_until_graded():
            process = grader.current_row_number == row_number and grader._worker._process
            if process and process.pid:
                process.terminate()
            rows = load_rows()
            return rows["Bea"].error and not any(row.is_waiting for row in rows.values())

        QTest.keySequence(table_panel.table, QKeySequence("Ctrl+A"))
        driver.click(table_panel.regrade_button)
        driver.wait_until(terminate_worker_until_graded)
        assert "stopped twice" in load_rows()["Bea"].error
        assert load_rows()["Ada"].grade

    def test_removal_keeps_files(self, driver, table_panel, tmp_path):
        click_row(driver, "Ada")
        driver.click(table_panel.remove_button)
        driver.wait_until(lambda: get_names(driver) == ["Bea"])
        driver.accept_next_dialog()
        driver.click(table_panel.clear_button)
        driver.wait_until(lambda: get_names(driver) == [])
        assert load_rows() == {}
        assert len(list((tmp_path / "drive/Ada").iterdir())) == 12

    def test_series_choices_name_patients(self, driver, tmp_path):
        write_patient(tmp_path / "both/a", "Ada", 0.08)
        write_patient(tmp_path / "both/b", "<b>Bea", 0.65, "20210102")
        shutil.make_archive(tmp_path / "both", "zip", tmp_path / "both")
        captions = []

        def select_bea(dialog):
            menu = dialog.findChild(QComboBox)
            captions.extend(menu.itemText(index) for index in range(menu.count()))
            menu.setCurrentIndex(menu.findText("Bea", Qt.MatchFlag.MatchContains))

        driver.accept_next_dialog(select_bea)
        driver.open_scan(tmp_path / "both.zip")
        titles = ["Invented Ada · 2021-03-04", "Invented <b>Bea · 2021-01-02"]
        assert [caption.partition(" · Series")[0] for caption in captions] == titles
        assert "patient" not in "".join(captions)
        assert get_open_titles(driver) == titles[1:]
        assert driver.widget.open_panel.series_menu.native.currentText() == captions[1]
        assert Worklist().rows() == []
        driver.viewer.layers.clear()
