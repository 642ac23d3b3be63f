"""Conversion of results to text, figures and files."""
