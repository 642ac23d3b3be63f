"""Measurements of lung regions, rulers and ROIs."""
