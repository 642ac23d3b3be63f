"""Each test fails if napari changes a private API that `viewer.napari_private` uses."""

import re
from pathlib import Path

import napari
import numpy as np
import pytest
from napari.components import ViewerModel

from napari_covid_severity.viewer import napari_private
from napari_covid_severity.viewer.napari_private import Labels, hide_brush_background, unwrap_viewer

pytestmark = pytest.mark.viewer


def test_contour_hook_receives_displayed_spacing():
    calls = []

    def draw_outline(labels, spacing):
        calls.append((labels.shape, spacing.tolist()))
        return labels

    viewer = ViewerModel()
    viewer.add_layer(Labels(np.ones((4, 5, 6), np.uint8), draw_outline, scale=(3, 2, 1)))
    assert calls[-1] == ((5, 6), [2, 1])
    viewer.dims.order = (1, 0, 2)
    assert calls[-1] == ((4, 6), [3, 1])


def test_tool_overlay_is_deferred():
    layer = Labels(np.zeros((2, 4, 4), np.uint8), None)
    assert not layer._overlays["polygon"].visible
    layer.editable, layer.mode = True, "polygon"
    assert layer._overlays["polygon"].visible


def test_brush_background_is_hidden():
    viewer = ViewerModel()
    hide_brush_background(viewer)
    assert viewer.canvas.overlays["_brush_circle"].box is False


def test_plugin_proxy_is_unwrapped():
    from napari.utils._proxies import PublicOnlyProxy

    viewer = ViewerModel()
    assert unwrap_viewer(PublicOnlyProxy(viewer)) is viewer
    assert unwrap_viewer(viewer) is viewer


def test_subclass_has_labels_writer_type():
    layer = Labels(np.zeros((2, 4, 4), np.uint8), None)
    assert isinstance(layer, napari.layers.Labels)
    assert layer.as_layer_data_tuple()[2] == "labels"


def test_other_modules_use_public_api():
    private_use = re.compile(r"napari[.\w]*\._|\b(viewer|layer|layers|window|dims|canvas)\._[a-z]")
    module_path = Path(napari_private.__file__)
    paths = set(module_path.parent.rglob("*.py")) - {module_path}
    assert [path.name for path in paths if private_use.search(path.read_text("utf-8"))] == []
