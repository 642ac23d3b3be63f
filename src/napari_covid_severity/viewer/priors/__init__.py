"""Side-by-side comparison of a scan with a prior of the same patient."""
