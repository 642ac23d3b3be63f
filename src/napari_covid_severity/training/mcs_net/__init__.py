"""McS-Net: a Siamese network and nearest prototypes, from a few slices of each class."""
