"""Volumes between two scans, beside DEM differencing and M3C2. M3C2 needs py4dgeo."""

import contextlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator

import numpy as np

from benchmarks.manifold.ground import DATA, autzen
from benchmarks.manifold.scan_peers import tin_heights
from benchmarks.manifold.sites import FAULTS, SIDE, site
from benchmarks.manifold.terrains import CORNER, farmland, hillside, survey
from benchmarks.table import Row
from orbitlib import OrbitAtlas, compare_surfaces, read_cloud

_FOOT = 0.3048
_SHAPES: dict[str, tuple[float, Callable[[np.ndarray], np.ndarray], float]] = {
    "a cone": (20, lambda r: 8 * (1 - r), np.pi * 20**2 * 8 / 3),
    "a pit": (15, lambda r: -4 * (1 - r**2), -np.pi * 15**2 * 4 / 2),
    "a 5 cm layer": (35, lambda r: 0.05 + 0 * r, np.pi * 35**2 * 0.05),
}
"""Each one's radius in metres, its height by the share of that, and its volume."""


def rows(device: str, quick: bool) -> Iterator[Row]:
    sites = {name: points * _FOOT for name, points in autzen().items()}
    sites |= {each.__name__: survey(each, 50_000) for each in (hillside, farmland)}
    for name, points in sites.items():
        yield from _planted(name, points, 3 if quick else 10)
        yield _still(name, points, 20 if quick else 100)
    for fault in FAULTS:
        yield _faulty(fault, 20 if quick else 100)
    if (DATA / "surveys").is_dir():
        yield from _track()


def _halves(points: np.ndarray, seed: int) -> list[np.ndarray]:
    return np.array_split(np.random.default_rng(seed).permutation(points), 2)


def _dem_difference(first: np.ndarray, second: np.ndarray, places: np.ndarray) -> np.ndarray:
    return tin_heights(second, places) - tin_heights(first, places)


def _planted(name: str, points: np.ndarray, seeds: int) -> Iterator[Row]:
    """DEM differencing is told the true outline, and sums all of a TIN's difference within it."""
    centre, errors = np.median(points[:, :2], axis=0), {shape: [] for shape in _SHAPES}
    for seed in range(seeds):
        first, second = _halves(points, seed)
        before = OrbitAtlas().fit(first)
        for shape, (radius, height, volume) in _SHAPES.items():
            shares, moved = np.linalg.norm(second[:, :2] - centre, axis=1) / radius, second.copy()
            moved[:, 2] += np.where(shares < 1, height(shares), 0)
            found = compare_surfaces(before, OrbitAtlas().fit(moved))
            offsets = np.indices((400, 400)).reshape(2, -1).T / 4 - 49.875
            places = centre + offsets[np.linalg.norm(offsets, axis=1) < radius + 2]
            theirs = np.nansum(_dem_difference(first, moved, places)) / 16
            each = (found.fill - found.cut, found.net, theirs)
            errors[shape].append(np.divide(each, volume) - 1)
    for shape, own in errors.items():
        counted, net, theirs = np.sqrt(np.mean(np.square(own), axis=0))
        yield Row(
            f"{name}: {shape}, of {abs(_SHAPES[shape][2]):,.0f} m³",
            f"DEM differencing: {theirs:.2%}",
            "",
            f"fill less cut {counted:.2%}; net {net:.2%}",
        )


def _still(name: str, points: np.ndarray, seeds: int) -> Row:
    found = [
        compare_surfaces(*(OrbitAtlas().fit(h) for h in _halves(points, s))) for s in range(seeds)
    ]
    within = sum(abs(each.net) <= each.net_uncertainty for each in found)
    named, shifted = (sum(bool(getattr(f, n)) for f in found) for n in ("regions", "shift"))
    return Row(
        f"{name}: {seeds} pairs in which nothing moved",
        "",
        "",
        f"net within its uncertainty in {within}, a region in {named}, misregistered in {shifted}",
    )


def _faulty(fault: str, seeds: int) -> Row:
    trials = np.array([_trial(fault, seed) for seed in range(seeds)])
    ours, theirs, stated = np.sqrt(np.mean(trials[:, :3] ** 2, axis=0))
    piles, nets, named = trials[:, 3:].sum(axis=0).astype(int)
    return Row(
        f"{seeds} sites with {fault}: RMS error {ours:.2%}, stated ± {stated:.1%}",
        f"DEM differencing: {theirs:.2%}",
        "",
        f"within uncertainty: the pile in {piles}, net in {nets}; without it, a region in {named}",
    )


def _trial(fault: str, seed: int) -> list[float]:
    """The pile is our largest region. DEM differencing is told its true outline."""
    first, still, piled, centre, radius, volume, offset = site(fault, seed)
    before = OrbitAtlas().fit(first)
    unmoved, moved = (compare_surfaces(before, OrbitAtlas().fit(p)) for p in (still, piled))
    places = CORNER[:2] + np.indices((4 * SIDE, 4 * SIDE)).reshape(2, -1).T / 4 + 0.125
    pile, outline = moved.regions[0], places[np.hypot(*(places - centre).T) < radius + 1]
    theirs = np.nansum(_dem_difference(first, piled, outline)) / 16
    return [
        pile.volume / volume - 1,
        theirs / volume - 1,
        pile.volume_uncertainty / volume,
        abs(pile.volume - volume) <= pile.volume_uncertainty,
        abs(moved.net - volume - offset * moved.area) <= moved.net_uncertainty,
        bool(unmoved.regions),
    ]


def _track() -> Iterator[Row]:
    files = [DATA / f"surveys/autzen-bmx-{year}.las" for year in (2010, 2023)]
    first, second = (read_cloud(file, linear=True).points for file in files)
    before, after = OrbitAtlas().fit(first), OrbitAtlas().fit(second)
    found, (low, high) = compare_surfaces(before, after), np.sort(first[:, :2], axis=0)[[0, -1]]
    places = np.mgrid[low[0] : high[0] : 0.25, low[1] : high[1] : 0.25].reshape(2, -1).T
    ours = after.height(places) - before.height(places)
    both = np.array([ours, _dem_difference(first, second, places)])
    both = both[:, np.isfinite(both).all(axis=0)]
    yield Row(
        f"The BMX track, 2010 to 2023: net {found.net:.0f} ± {found.net_uncertainty:.0f} m³ over "
        f"{found.area:.0f} m², and {both[0].sum() / 16:.0f} m³ where the TINs reach too",
        f"DEM differencing: {both[1].sum() / 16:.0f} m³",
        "",
        _agreement(both),
    )
    if importlib.util.find_spec("py4dgeo"):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # it writes a log
            import py4dgeo

            epochs = tuple(py4dgeo.Epoch(each - first.mean(axis=0)) for each in (first, second))
            cores = second - first.mean(axis=0)
            m3c2 = py4dgeo.M3C2(
                epochs=epochs,
                corepoints=cores,
                cyl_radius=1.5,
                normal_radii=[3.0],
                max_distance=5.0,
            )
            both = np.array([before.signed_error(second), m3c2.run()[0]])
        both = both[:, np.isfinite(both).all(axis=0)]
        yield Row("The same, as each new point's `signed_error`", "M3C2", "", _agreement(both))


def _agreement(both: np.ndarray) -> str:
    return (
        f"correlation {np.corrcoef(both)[0, 1]:.3f}; they differ by a median of "
        f"{100 * np.median(np.abs(both[0] - both[1])):.1f} cm, in changes of "
        f"{100 * np.sqrt(np.mean(both[1] ** 2)):.0f} cm RMS"
    )
