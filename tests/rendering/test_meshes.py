import numpy as np

from napari_covid_severity.rendering.meshes import build_mesh

SHAPE, SPACING = (20, 120, 90), (5, 0.7, 0.9)


def test_empty_mask_has_no_mesh():
    assert build_mesh(np.zeros(SHAPE, bool), SPACING) is None


def test_mesh_aligns_with_mask():
    mask = np.zeros(SHAPE, bool)
    mask[12:, 20:70, 40:80] = True  # truncated by the end of the scan
    vertices, _ = build_mesh(mask, SPACING)
    expected = np.array([(11.5, 19.5, 39.5), (19.5, 69.5, 79.5)])
    error_mm = np.abs([vertices.min(axis=0), vertices.max(axis=0)] - expected) * SPACING
    assert error_mm.max() < 1.5
