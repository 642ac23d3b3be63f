"""Grading of many scans into two tables, locally or on a Dask cluster."""
