"""Three linked orthogonal planes: napari's canvas, and two small views beside it."""
