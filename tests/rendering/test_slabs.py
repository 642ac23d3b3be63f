import numpy as np
import pytest

from napari_covid_severity.rendering.slabs import Slab


@pytest.mark.parametrize(("spacing", "expected"), [(0.7, 14), (1, 10), (5, 2), (30, 1)])
def test_thickness_rounds_to_slice_count(spacing, expected):
    assert Slab.from_thickness("max", 10, spacing).size == expected


@pytest.mark.parametrize(("mode", "expected"), [("min", 0), ("mean", 1.5), ("max", 3)])
def test_slab_is_truncated_at_volume_end(mode, expected):
    ramp = np.arange(10).reshape(1, 10, 1)
    assert Slab(mode, 2, 2).project_volume(ramp, 1, 1).item() == expected
