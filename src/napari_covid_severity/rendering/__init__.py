"""Display utilities: colormaps, slab projections and surface meshes."""
