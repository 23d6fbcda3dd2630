"""The default fit of terrain, beside a TIN of the same points."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import trimesh
from scipy.spatial import KDTree
from threadpoolctl import threadpool_limits

from benchmarks.manifold.scan_peers import tin_heights
from benchmarks.manifold.terrains import farmland, hillside, survey
from benchmarks.table import Row
from orbitlib import OrbitAtlas, read_cloud
from orbitlib.manifold import split_of

DATA = Path(os.environ.get("ORBIT_TEST_DATA", ""))


def autzen() -> dict[str, np.ndarray]:
    """Its ground, in feet, if the data is there."""
    file = DATA / "clouds/autzen_trim.laz"
    return {"Autzen": read_cloud(file, where="classification = 2").points} if file.exists() else {}


def rows(device: str, quick: bool) -> Iterator[Row]:
    small = autzen() | {each.__name__: survey(each, 25_000) for each in (hillside, farmland)}
    for name, points in small.items():
        yield _beside_tin(name, points, 5)
    for ground in () if quick else (hillside, farmland):
        yield _beside_tin(ground.__name__, survey(ground, 1_000_000), 2)
    for name, points in small.items():
        yield _trust(name, points)
    if (file := DATA / "clouds/horse_binary_be.ply").exists():
        horse = OrbitAtlas().fit(read_cloud(file).points)
        mesh = trimesh.Trimesh(*horse.mesh(), process=False)
        shape = f"{mesh.body_count} bodies, {'closed' if mesh.is_watertight else 'open'}"
        yield Row(f"The horse's mesh, of {horse.n_charts_} charts", "", "", shape)


def _cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def _beside_tin(name: str, points: np.ndarray, rounds: int) -> Row:
    """Both are timed to the heights of the held-out points, and judged where both have one."""
    atlas, is_test = OrbitAtlas(), split_of(points, 0) == 2
    train, test = points[~is_test], points[is_test]
    works = (partial(atlas.fit, points), partial(tin_heights, train, test[:, :2]))
    with threadpool_limits(1):  # idle threads would spin, and be charged to the TIN
        ours, theirs = np.min([list(map(_cpu_seconds, works)) for _ in range(rounds)], axis=0)
    errors = np.array([atlas.height(test[:, :2]), works[1]()]) - test[:, 2]
    own, tin = np.sqrt(np.square(errors[:, np.isfinite(errors).all(axis=0)]).mean(axis=1))
    with tempfile.TemporaryDirectory() as folder:
        atlas.save(file := Path(folder, "atlas.safetensors"))
        size = file.stat().st_size / len(points)
    return Row(
        f"{name}, {len(points):,} points: {ours:.2f} CPU s, {size:.1f} bytes a point",
        f"TIN: {theirs:.2f} CPU s, RMSE {tin:.3g}",
        f"time {ours / theirs:.1f}, RMSE {own / tin:.3f}",
        f"RMSE {own:.3g}, {atlas.covered_:.2%} covered",
    )


def _trust(name: str, points: np.ndarray) -> Row:
    """Strays, sides, the search against the mesh, and seams."""
    generator, atlas = np.random.default_rng(0), OrbitAtlas().fit(points)
    test, noise = points[split_of(points, 0) == 2], atlas.vertical_rmse_
    spikes = generator.choice(points, 3) + np.outer([25, -25, 500], [0, 0, 1])
    spoilt = OrbitAtlas().fit(np.vstack([points, spikes, [0, 0, 0], 2 * points[0]]))
    errors, with_strays = (fit.reconstruction_error(test) for fit in (atlas, spoilt))
    moved = np.quantile(with_strays, 0.99) / np.quantile(errors, 0.99) - 1
    wrong = np.mean(atlas.signed_error(test + np.array([0, 0, 3])) < 0)
    mesh = trimesh.Trimesh(*atlas.mesh(), process=False)
    excess = (atlas.reconstruction_error(points) - _mesh_distances(mesh, points)).max()
    return Row(
        f"{name}: five strays move p99 by {moved:+.1%}; {wrong:.2%} of raised points are below",
        f"its mesh, of {mesh.body_count} bodies",
        "",
        f"an error exceeds the distance to the mesh by at most {excess / noise:.2f} RMSE; the "
        f"largest step at a seam is {_largest_step(atlas, test) / noise:.1g} RMSE",
    )


def _mesh_distances(mesh: trimesh.Trimesh, points: np.ndarray) -> np.ndarray:
    near = KDTree(mesh.triangles_center).query(points, 12)[1]
    each = (
        trimesh.triangles.closest_point(mesh.triangles[n] - points[:, None], 0 * points)
        for n in near.T
    )
    return np.min([np.linalg.norm(offsets, axis=1) for offsets in each], axis=0)


def _largest_step(atlas: OrbitAtlas, points: np.ndarray) -> float:
    """Halve the way between neighbours of different charts, always towards the larger rise."""
    charts, near = atlas.predict(points), KDTree(points).query(points, [2])[1][:, 0]
    first, second = (each[charts != charts[near], :2] for each in (points, points[near]))
    for _ in range(20):
        a, b, c = map(atlas.height, (first, middle := (first + second) / 2, second))
        is_left = (np.abs(b - a) > np.abs(c - b))[:, None]
        first, second = np.where(is_left, first, middle), np.where(is_left, middle, second)
    return float(np.nanmax(np.abs(atlas.height(first) - atlas.height(second)), initial=0))
