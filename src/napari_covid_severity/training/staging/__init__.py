"""The recipe for the staging classifiers."""
