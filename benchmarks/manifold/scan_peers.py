"""What surveyors use in place of an atlas: TINs, local planes and a k-nearest filter."""

import numpy as np
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import KDTree


def tin_heights(vertices: np.ndarray, places: np.ndarray) -> np.ndarray:
    """NaN outside the hull. The places are sorted, since SciPy walks from each to the next."""
    corner = vertices[:, :2].min(axis=0)
    tin, places = LinearNDInterpolator(vertices[:, :2] - corner, vertices[:, 2]), places - corner
    order, heights = KDTree(places, balanced_tree=False).indices, np.empty(len(places))
    heights[order] = tin(places[order])
    return heights


def nearest_planes(cloud: np.ndarray, points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each point's distance from the plane through its k nearest in the cloud, and its normal."""
    near = cloud[KDTree(cloud).query(points, k)[1]]
    centres = near.mean(axis=1)
    normals = np.linalg.svd(near - centres[:, None], full_matrices=False)[2][:, -1]
    return np.abs(((points - centres) * normals).sum(axis=1)), normals


def nearest_distances(cloud: np.ndarray, points: np.ndarray, k: int) -> np.ndarray:
    """The mean distance to the k nearest, as statistical outlier removal takes it."""
    return KDTree(cloud).query(points, np.arange(1, k + 1))[0].mean(axis=1)
