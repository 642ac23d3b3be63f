"""SQLite storage of support sets and readings."""
