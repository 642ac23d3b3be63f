"""Restores the display settings that `ViewerDriver.reset` leaves unchanged."""

from contextlib import contextmanager

from napari_covid_severity.viewer.layouts import READING


@contextmanager
def preserve_view(driver):
    layer = driver.session.layer
    window, visibility = (
        layer.contrast_limits,
        {item: item.visible for item in driver.viewer.layers},
    )
    yield driver
    driver.widget.layouts.set_layout(READING)
    driver.crosshair.hidden_decorations.clear()
    driver.crosshair.set_slab("mean", 0)
    layer.contrast_limits = window
    for item, is_visible in visibility.items():
        item.visible = is_visible
