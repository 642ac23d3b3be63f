"""napari layers: the CT, its overlays, the 3-D view and the layer writers."""
