"""Atlases of small orbits: the cells of a cloud, a chart for each, and meshes."""
