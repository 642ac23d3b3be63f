"""The support set: labelling slices, curating examples and explaining grades."""
