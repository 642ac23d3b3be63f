"""The worklist in the viewer: its table, background grading and navigation."""
