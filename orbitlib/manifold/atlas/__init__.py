"""An atlas of small orbits: cutting a cloud into cells, a chart for each, and meshes of them."""
