"""Atlases of real scans, on held-out points. The scans are in ORBIT_TEST_DATA's `clouds`."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from scipy.stats import gmean
from sklearn.metrics import roc_auc_score

from benchmarks.manifold import scan_peers
from benchmarks.table import Row, timed
from orbitlib import OrbitAtlas, read_cloud
from orbitlib.manifold import split_of
from orbitlib.manifold.local_pca import local_pca_errors

_SCANS = {
    "the bunny": ("bun000_range_ascii.ply", None),
    "the horse": ("horse_binary_be.ply", None),
    "Autzen's ground": ("autzen_trim.laz", "classification = 2"),
    "the stereo scan": ("stereo_organised_nan.pcd", None),
}
_NEIGHBOURS = (4, 8, 16, 32)


@dataclass(frozen=True)
class Fitted:
    """`figures` are the mean and the 99th percentile of the test points' errors."""

    atlas: OrbitAtlas
    train: np.ndarray
    test: np.ndarray
    seconds: float
    size: int
    figures: np.ndarray

    @classmethod
    def of(cls, points: np.ndarray, atlas: OrbitAtlas) -> "Fitted":
        seconds, splits = timed(partial(atlas.fit, points)), split_of(points, 0)
        with tempfile.TemporaryDirectory() as folder:
            atlas.save(file := Path(folder, "atlas.safetensors"))
            size, saved = file.stat().st_size, OrbitAtlas.load(file)
        train, test = points[splits == 0], points[splits == 2]
        return cls(saved, train, test, seconds, size, _figures(saved.reconstruction_error(test)))

    def beside(self, name: str, peer: str, theirs: np.ndarray) -> Row:
        return Row(
            f"{self.atlas.n_charts_} charts, {name}: {self.size / 1e3:.0f} kB in "
            f"{self.seconds:.0f} s",
            f"{peer}: {_pair(100 * theirs / self.atlas.radius_)}",
            _pair(self.figures / theirs),
            _pair(100 * self.figures / self.atlas.radius_),
        )


def _figures(errors: np.ndarray) -> np.ndarray:
    return np.array([errors.mean(), np.quantile(errors, 0.99)])


def _pair(figures: np.ndarray) -> str:
    return "{:#.2g}, {:#.2g}".format(*figures)


def rows(device: str, quick: bool) -> Iterator[Row]:
    """Errors are the mean and the 99th percentile, in hundredths of the cloud's radius."""
    folder = Path(os.environ.get("ORBIT_TEST_DATA", ""), "clouds")
    if not folder.is_dir():
        yield Row("Atlases: skipped, since ORBIT_TEST_DATA has no scans", "", "", "")
        return
    scans, fits, ratios = {}, {}, []
    for name, (file, where) in _SCANS.items():
        scans[name] = read_cloud(folder / file, columns=["x", "y", "z"], where=where).points
        fit = fits[name] = Fitted.of(scans[name], OrbitAtlas(charts=128, device=device))
        planes = _figures(local_pca_errors(fit.train, fit.test, 2, rounds=300))
        ratios += list(fit.figures / planes)
        yield fit.beside(name, "1,024 planes", planes)
    yield Row("The geometric mean of those eight ratios", "", f"{gmean(ratios):.2f}", "")
    far = ", ".join(f"{_far_vertices(scans[name], fit.atlas):.2%}" for name, fit in fits.items())
    yield Row("Their meshes' vertices far from the cloud", "", "", far)
    yield from _detection_rows(fits["the bunny"])


def _far_vertices(points: np.ndarray, atlas: OrbitAtlas) -> float:
    """The share that is farther than twice the 99th percentile of the points' spacing."""
    tree = KDTree(points)
    spacing = np.quantile(tree.query(points, [2])[0], 0.99)
    return float((tree.query(atlas.mesh()[0])[0] > 2 * spacing).mean())


def _detection_rows(bunny: Fitted) -> Iterator[Row]:
    """Held-out points are moved, and each method ranks them among those that were not."""
    generator, train, test = np.random.default_rng(0), bunny.train, bunny.test
    normals = scan_peers.nearest_planes(train, test, 16)[1]
    normals *= np.sign(normals[:, 2:])  # towards the scanner
    in_bumps = KDTree(generator.choice(test, 10)).query(test)[0] < 0.008
    directions = generator.normal(size=test.shape)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    strays = directions * generator.uniform(0.002, 0.005, (len(test), 1))
    cases = {
        "bumps of 1 mm": (in_bumps, 0.001 * normals),
        "outliers 2 to 5 mm off": (generator.random(len(test)) < 0.1, strays),
    }
    for name, (is_moved, moves) in cases.items():
        points, auc = test + moves * is_moved[:, None], partial(roc_auc_score, is_moved)
        planes = max(auc(scan_peers.nearest_planes(train, points, k)[0]) for k in _NEIGHBOURS)
        nearest = max(auc(scan_peers.nearest_distances(train, points, k)) for k in _NEIGHBOURS)
        yield Row(
            f"Finding {name} on the bunny",
            f"1,024 planes: {auc(local_pca_errors(train, points, 2, rounds=300)):.4f}; "
            f"a plane at each point: {planes:.4f}; a k-nearest filter: {nearest:.4f}",
            "",
            f"AUC {auc(bunny.atlas.reconstruction_error(points)):.4f}",
        )
