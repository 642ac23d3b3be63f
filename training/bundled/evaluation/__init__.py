"""Metrics of the model card, measured on the validation patients."""
