"""Slice images and plot data, shared by the viewer and the exports."""
