"""Mask editing: brushes, connected components, region growing and slice interpolation."""
