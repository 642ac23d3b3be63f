import pytest
from export.factories import make_box_chest, make_known_result


@pytest.fixture
def result():
    return make_known_result(make_box_chest())
