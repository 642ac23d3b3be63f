"""Open scans: loading, analysis, persistence and the result on screen."""
