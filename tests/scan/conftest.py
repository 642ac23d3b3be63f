import pytest
from scan.builders import make_phantom


@pytest.fixture(scope="session")
def chest():
    return make_phantom()
