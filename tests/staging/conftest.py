import pytest

from napari_covid_severity import ModelError
from napari_covid_severity.staging.classifier import find_densenet_weights


@pytest.fixture(scope="session")
def densenet():
    """The directory of the ImageNet weights, which the bundled classifier requires."""
    try:
        return find_densenet_weights(None).parent
    except ModelError as error:
        pytest.skip(str(error))
