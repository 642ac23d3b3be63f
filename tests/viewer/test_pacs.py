"""The PACS dialogs, against servers on the loopback interface.

The round trip is a chain of class-scoped fixtures. Each performs one step and returns what it
observed, so the tests do not depend on their order.
"""

from types import SimpleNamespace

import pytest
from pacs.mock_servers import run_dicom_server, run_tcp_proxy
from pacs.orthanc import make_chest_scan, make_chest_study, run_orthanc
from pydicom import uid
from pynetdicom import evt
from qtpy.QtGui import QKeySequence
from qtpy.QtTest import QTest
from scan.builders import write_datasets
from viewer.driver import LEFT_BUTTON

from napari_covid_severity import pacs
from napari_covid_severity.job import Job
from napari_covid_severity.signing import sign
from napari_covid_severity.viewer.widgets.dialogs import Dialog
from napari_covid_severity.worklist import Worklist

pytestmark = [pytest.mark.viewer, pytest.mark.slow]


@pytest.fixture(scope="module")
def orthanc(require_program, tmp_path_factory):
    require_program("Orthanc")
    with run_orthanc(tmp_path_factory.mktemp("pacs")) as server:
        yield server


@pytest.fixture
def home():
    """Keep the data directory of `class_driver`, instead of a new one for each test."""


@pytest.fixture(scope="class")
def driver(class_driver):
    return class_driver


def open_panel(driver, caption):
    button = driver.widget.pacs_menu.button
    driver.click(button)
    (action,) = (action for action in button.popup.actions() if action.text().startswith(caption))
    QTest.mouseClick(button.popup, LEFT_BUTTON, pos=button.popup.actionGeometry(action).center())
    dialogs = button.native.findChildren(Dialog)
    return next(dialog for dialog in dialogs if dialog.windowTitle().startswith(caption)).widgets[0]


def run_task(driver, panel, button):
    """Click `button`, wait for its task, and return the status text."""
    driver.click(button)
    driver.wait_until(lambda: not panel.task_panel.is_running)
    return panel.task_panel.status_label.value


def get_cells(table):
    model = table.model()
    rows, columns = range(model.rowCount()), range(model.columnCount())
    return [[model.index(row, column).data() for column in columns] for row in rows]


def list_downloads():
    return list(Worklist().prepare_download_directory().iterdir())


@pytest.fixture(scope="class")
def server_setup(driver, orthanc):
    """Add Orthanc as the server "ward", after one attempt with an address that has no scheme."""
    panel = open_panel(driver, "Search")

    def submit_form(url):
        def fill_form(dialog):
            name, address, *_ = dialog.widgets[1]
            name.value, address.value = name.value or "ward", url

        driver.accept_next_dialog(fill_form)
        return run_task(driver, panel, panel.add_button)

    observed = SimpleNamespace(
        could_search=panel.search_button.enabled,
        initial_status=panel.task_panel.status_label.value,
        error_status=submit_form("ward.example"),
    )
    submit_form(orthanc.dicom_url)
    observed.echo_status = run_task(driver, panel, panel.test_button)
    return observed


@pytest.fixture(scope="class")
def fetched_scan(driver, orthanc, server_setup):
    """Find the current study among four, fetch it, and open it from the worklist."""
    datasets = orthanc.store_datasets(make_chest_study(StudyDate="20210304", AccessionNumber="A1"))
    orthanc.store_datasets(make_chest_study(make_chest_scan(0.2), StudyDate="20210101"))
    orthanc.store_datasets(make_chest_study(StudyDate="20210102", SeriesDescription="Head")[:2])
    orthanc.store_datasets(make_chest_study(StudyDate="20210103", PatientID="OTHER")[:2])
    panel = open_panel(driver, "Search")
    QTest.keyClicks(panel.fields["accession"].native, "A1")
    run_task(driver, panel, panel.search_button)
    cells = get_cells(panel.table)
    QTest.keySequence(panel.table, QKeySequence("Ctrl+A"))
    status = run_task(driver, panel, panel.fetch_button)
    panel.native.window().reject()
    driver.wait_until(lambda: driver.widget.open_panel.worklist_panel.model.queue.next)
    driver.press_keys(".")
    driver.wait_until_idle()
    study_uid = datasets[0].StudyInstanceUID
    return SimpleNamespace(cells=cells, status=status, session=driver.session, study_uid=study_uid)


@pytest.fixture(scope="class")
def opened_priors(driver, fetched_scan, tmp_path_factory):
    """Open one prior from the worklist and one from the server."""
    datasets = make_chest_study(make_chest_scan(0.3), StudyDate="20210202")
    local_source = write_datasets(datasets, tmp_path_factory.mktemp("scans") / "disc")
    Worklist().add(Job().run(local_source))
    panel = open_panel(driver, "Priors")
    driver.wait_until(lambda: get_cells(panel.table))
    run_task(driver, panel, panel.search_button)
    sources = [(row[2], row[-1]) for row in get_cells(panel.table)]
    QTest.keySequence(panel.table, QKeySequence("Ctrl+A"))
    run_task(driver, panel, panel.open_button)
    sessions = driver.controller.session_manager.sessions
    driver.wait_until(lambda: [session.is_editable for session in sessions] == [True] * 3)
    return SimpleNamespace(
        local_source=local_source,
        sources=sources,
        messages=driver.pop_messages(),
        is_dialog_visible=panel.visible,
        active_session=driver.session,
        visibility={session.scan.exam.study_date: session.layer.visible for session in sessions},
    )


@pytest.fixture(scope="class")
def sent_results(driver, orthanc, fetched_scan, opened_priors):
    """Send the result, sign it, and send it again."""
    panel = open_panel(driver, "Send")
    driver.wait_until(lambda: "preliminary" in panel.description_label.value)
    preliminary_status = run_task(driver, panel, panel.send_button)
    object_count = len(orthanc.get_results(fetched_scan.study_uid))
    driver.session.set_report(sign(driver.result, "A. Roe").opinion.report)
    driver.wait_until(lambda: "is signed" in panel.description_label.value)
    return SimpleNamespace(
        panel=panel,
        preliminary_status=preliminary_status,
        object_count=object_count,
        signed_status=run_task(driver, panel, panel.send_button),
        datasets=orthanc.get_results(fetched_scan.study_uid),
    )


class TestRoundTrip:
    def test_search_requires_server(self, server_setup):
        assert not server_setup.could_search
        assert "Add" in server_setup.initial_status

    def test_invalid_address_is_explained(self, server_setup):
        assert "dicom://AE@HOST:PORT" in server_setup.error_status

    def test_echo(self, server_setup):
        assert server_setup.echo_status == "ward answers."

    def test_search_by_accession(self, fetched_scan):
        expected = ["Invented Ida", "MADE-UP-7", "2021-03-04", "A1", "5 Chest", "20", ""]
        assert fetched_scan.cells == [expected]

    def test_fetch_into_worklist(self, fetched_scan):
        assert fetched_scan.status == "Fetched 1 into the worklist."
        assert fetched_scan.session.scan.fingerprint == make_chest_scan().fingerprint

    def test_priors_from_both_sources(self, opened_priors):
        assert opened_priors.sources == [("2021-02-02", "Worklist"), ("2021-01-01", "ward")]

    def test_priors_open_hidden(self, fetched_scan, opened_priors):
        assert "Shift+P" in opened_priors.messages[0]
        assert not opened_priors.is_dialog_visible
        assert opened_priors.active_session is fetched_scan.session
        assert opened_priors.visibility == {"20210304": True, "20210202": False, "20210101": False}

    def test_send_preliminary(self, sent_results):
        count, status = sent_results.object_count, sent_results.preliminary_status
        assert status.endswith(f"2021-03-04: ward stored {count} objects, marked as preliminary.")

    def test_send_signed(self, sent_results):
        assert sent_results.signed_status.endswith("marked as signed.")
        reports = [dataset for dataset in sent_results.datasets if dataset.Modality == "SR"]
        assert sorted(report.VerificationFlag for report in reports) == ["UNVERIFIED", "VERIFIED"]

    def test_close_releases_patient(self, driver, sent_results):
        priors_panel = open_panel(driver, "Priors")
        assert priors_panel.visible
        driver.click(driver.widget.open_panel.worklist_panel.close_button)
        driver.wait_until_idle()
        assert driver.controller.session_manager.sessions == []
        assert not sent_results.panel.send_button.enabled
        assert not priors_panel.visible

    def test_row_removal_deletes_only_downloads(self, opened_priors, sent_results):
        Worklist().remove_rows(row.number for row in Worklist().rows())
        assert list_downloads() == []
        assert opened_priors.local_source.exists()


class TestFailures:
    def test_cancel_stalled_fetch(self, driver, orthanc):
        orthanc.store_datasets(make_chest_study(PatientID="STALL"))
        with run_tcp_proxy(orthanc.dicom_port, after_bytes=200_000, stall=True) as port:
            pacs.add_server("slow", f"dicom://ORTHANC@127.0.0.1:{port}")
            panel = open_panel(driver, "Search")
            QTest.keyClicks(panel.fields["patient"].native, "STALL")
            run_task(driver, panel, panel.search_button)
            QTest.keySequence(panel.table, QKeySequence("Ctrl+A"))
            driver.click(panel.fetch_button)
            driver.wait_until(lambda: 0 < panel.task_panel.progress_bar.native.value() < 20)
            assert run_task(driver, panel, panel.task_panel.cancel_button).endswith("Cancelled.")
        assert (Worklist().rows(), list_downloads()) == ([], [])
        driver.accept_next_dialog()
        run_task(driver, panel, panel.remove_button)
        assert pacs.list_servers() == []
        panel.native.window().reject()

    def test_rejection_is_shown_in_dock(self, driver, tmp_path):
        connections = []
        handlers = {evt.EVT_C_STORE: lambda _: 0, evt.EVT_CONN_OPEN: connections.append}
        with run_dicom_server([uid.EncapsulatedPDFStorage], handlers) as url:
            pacs.add_server("plain", url)
            driver.open_scan(write_datasets(make_chest_study(), tmp_path / "scan"))
            open_panel(driver, "Priors")
            panel = open_panel(driver, "Send")
            driver.wait_until(lambda: "preliminary" in panel.description_label.value)
            assert not connections
            driver.click(panel.send_button)
            panel.native.window().reject()
            driver.wait_until(lambda: not panel.task_panel.is_running)
        pacs.remove_server("plain")
        (message,) = driver.pop_messages()
        assert message.startswith("Invented Ida · 2021-03-04: plain refused seg.dcm")
        assert connections
