import pytest
from pacs.orthanc import run_orthanc

from napari_covid_severity import pacs


@pytest.fixture(scope="session")
def orthanc(require_program, tmp_path_factory):
    """A shared server, so each test must use its own patients."""
    require_program("Orthanc")
    with run_orthanc(tmp_path_factory.mktemp("pacs")) as server:
        yield server


@pytest.fixture(params=["get", "move", "web"])
def server_name(request, orthanc):
    """The name of `orthanc`, configured for each retrieval method."""
    url = orthanc.web_url if request.param == "web" else orthanc.dicom_url
    move_port = orthanc.move_port if request.param == "move" else None
    return pacs.add_server("ward", url, move_port=move_port).name
