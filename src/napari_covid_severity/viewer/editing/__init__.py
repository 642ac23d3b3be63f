"""Interactive tools for masks, fissures and measurements, and undo."""
