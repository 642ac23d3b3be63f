"""Readers for the formats other than DICOM: NIfTI, NRRD, MetaImage, images, masks and tables."""
