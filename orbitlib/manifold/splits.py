"""Which points train, validate and test a fit, and how many a fit needs."""

import numpy as np

METHOD_VERSION = 3
"""Rises whenever the same points, settings and seed would give another manifold."""

SURFACE_VERSION = 5
"""The same for atlases and surfaces in three dimensions, and what is stored of their points."""

SPLITS = ("train", "validation", "test")

BEHIND_LOCAL_PCA = "worse_than_local_pca"
USABLE = ("fitted", BEHIND_LOCAL_PCA)
"""The statuses of a fit that is no worse than PCA."""

FEWEST_TESTED = 10
"""Fewer held-out points than this show neither a win nor a loss."""

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_BATCH = 1 << 16


def minimum_points(dim: int) -> int:
    """The fewest points, over all three splits, to which `dim` flows are fitted."""
    return 2 * dim + 10


def status_of(
    status: str, error: float | None, pca_error: float | None, radius: float, held_out: float
) -> str:
    """A fit whose held-out error is above PCA's, by more than rounding and chance, is not `fitted`.

    On a level floor, the two differ by about one part in the number of `held_out` points. And
    PCA's plane has no edge, whereas a few points fall a spacing or so past that of any other fit.
    """
    if status not in USABLE or error is None or pca_error is None or held_out < FEWEST_TESTED:
        return status
    allowed = pca_error * (1 + 3 / held_out) + 1e-5 * radius
    allowed += radius * min(2 / held_out**1.5, 0.005)
    return "worse_than_pca" if error > allowed else status


def split_of(points: np.ndarray, seed: int) -> np.ndarray:
    """Each point's index into `SPLITS`, with odds 80:10:10, as int8 of shape (n,).

    It depends only on the seed and the coordinates, so repeats of a point share a split.
    """
    tenths = point_hashes(points, seed) % np.uint64(10)
    return np.maximum(tenths.astype(np.int8) - 7, 0)


def distinct_rows(points: np.ndarray) -> np.ndarray:
    """One row's index for each distinct point, in a random order that only the points decide."""
    return np.unique(point_hashes(points, 0), return_index=True)[1]


def point_hashes(points: np.ndarray, seed: int) -> np.ndarray:
    """64 bits for each point, from the seed and its coordinates."""
    count, columns = points.shape
    salt = _mix(np.array([seed % 2**64], dtype=np.uint64) + _GOLDEN)
    keys = _mix(salt + _GOLDEN * np.arange(1, columns + 1, dtype=np.uint64))
    hashes = np.empty(count, dtype=np.uint64)
    rows = max(1, _BATCH // max(columns, 1))
    for first in range(0, count, rows):
        # Adding zero turns -0.0 into 0.0.
        bits = (np.asarray(points[first : first + rows], dtype=np.float64) + 0.0).view(np.uint64)
        hashes[first : first + rows] = _mix(_mix(bits ^ keys).sum(axis=1, dtype=np.uint64))
    return hashes


def _mix(bits: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: every input bit reaches every output bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
