"""What surveyors use in place of an atlas: TINs, local planes and a k-nearest filter."""

import numpy as np
from scipy.interpolate import LinearNDInterpolator
from scipy.spatial import Delaunay, KDTree

VERTEX_BYTES = 12
"""Three float32s. A TIN is charged nothing for its triangles, which can be found again."""


def tin_heights(vertices: np.ndarray, places: np.ndarray) -> np.ndarray:
    """NaN outside the hull. The places are sorted, since SciPy walks from each to the next."""
    corner = vertices[:, :2].min(axis=0)
    tin, places = LinearNDInterpolator(vertices[:, :2] - corner, vertices[:, 2]), places - corner
    order, heights = KDTree(places, balanced_tree=False).indices, np.empty(len(places))
    heights[order] = tin(places[order])
    return heights


def tin_errors(vertices: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The distance from the plane of the triangle over each point, or from the nearest vertex if
    that is less or there is no such triangle."""
    return _tin_errors(vertices, points)[0]


def _tin_errors(vertices: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    vertices, points = vertices - vertices[0], points - vertices[0]
    tin = Delaunay(vertices[:, :2])
    found = tin.find_simplex(points[:, :2])
    a, b, c = vertices[tin.simplices[found]].transpose(1, 0, 2)
    normals = np.cross(b - a, c - a)
    gaps = np.abs(((points - a) * normals).sum(axis=1)) / np.linalg.norm(normals, axis=1)
    return np.minimum(np.where(found < 0, np.inf, gaps), KDTree(vertices).query(points)[0]), found


def greedily_thinned(points: np.ndarray, count: int) -> np.ndarray:
    """Greedy insertion: each round adds the farthest point of each of the worst triangles."""
    kept = np.arange(0, len(points), len(points) // 64)
    while len(kept) < count:
        errors, triangles = _tin_errors(points[kept], points)
        order = np.argsort(-errors)
        farthest = order[np.sort(np.unique(triangles[order], return_index=True)[1])]
        kept = np.append(kept, farthest[: min(len(kept) // 10, count - len(kept))])
    return points[kept]


def nearest_planes(cloud: np.ndarray, points: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each point's distance from the plane through its k nearest in the cloud, and its normal."""
    near = cloud[KDTree(cloud).query(points, k)[1]]
    centres = near.mean(axis=1)
    normals = np.linalg.svd(near - centres[:, None], full_matrices=False)[2][:, -1]
    return np.abs(((points - centres) * normals).sum(axis=1)), normals


def nearest_distances(cloud: np.ndarray, points: np.ndarray, k: int) -> np.ndarray:
    """The mean distance to the k nearest, as statistical outlier removal takes it."""
    return KDTree(cloud).query(points, np.arange(1, k + 1))[0].mean(axis=1)
