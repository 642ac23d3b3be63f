"""Report text and tables, shared by the viewer, the command line and the exports."""
