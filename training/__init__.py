"""Offline scripts: `python -m training`, and the recipe of the bundled weights."""
