"""Inference backends, and the choice of device and process."""
