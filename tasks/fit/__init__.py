"""The job that fits manifolds to a point cloud."""
