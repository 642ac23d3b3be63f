"""The scan's grade, regions and report, and their export."""
