"""PDF reports. The submodules import ReportLab."""
