"""Per-slice predictions, their 3-D postprocessing, mask editing and quality checks."""
