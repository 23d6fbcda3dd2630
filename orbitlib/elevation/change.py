"""`compare_surfaces`: the volumes between two scans of one site."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from orbitlib.elevation import crs, reprojection
from orbitlib.elevation.ground import Ground
from orbitlib.elevation.regions import Difference, Lattice, find_regions
from orbitlib.elevation.registration import misregistration
from orbitlib.errors import InputError
from orbitlib.manifold.fitted import Elevations

if TYPE_CHECKING:
    from orbitlib.manifold import OrbitAtlas

_USUAL_CELLS, _MOST_CELLS = 250_000, 16_000_000
_BATCH = 2**18
_REGISTERED = 10_000
_MAP_SIDE = 300
_95_PERCENT = 1.96


@dataclass(frozen=True)
class Region:
    """`x` and `y` are its centre, in the first scan's own system. `volume` is negative for a cut.
    `peak` is the largest change in height."""

    x: float
    y: float
    area: float
    volume: float
    volume_uncertainty: float
    peak: float


@dataclass(frozen=True)
class SurfaceChange:
    """docs/surveys.md defines these. `regions` come largest first, and `shift` is None unless the
    scans look misregistered. `map` is the regions' change seen from above, north first, between
    the corners `bounds`; it is NaN outside the shared area."""

    fill: float
    cut: float
    net: float
    net_uncertainty: float
    area: float
    unit: str | None
    shift: tuple[float, ...] | None
    regions: tuple[Region, ...]
    bounds: tuple[float, ...] = field(repr=False)
    map: np.ndarray = field(repr=False, compare=False)


def compare_surfaces(before: OrbitAtlas, after: OrbitAtlas) -> SurfaceChange:
    """What changed from one fitted surface to the other, over the area that both cover."""
    return compare_grounds(
        Ground.of([before], "The first fit"), Ground.of([after], "The second fit")
    )


def in_one_system(before: Ground, after: Ground) -> tuple[Ground, Ground]:
    """Both in the first's system. A change of datum is refused, since its error would pass for
    movement."""
    if before.crs is None or after.crs is None:
        for ground in (each for each in (before, after) if each.crs != each.input_crs):
            raise InputError(
                f"One scan was converted from {crs.name_of(ground.input_crs)}, and the other "
                "states no system. Fit that one again with --crs."
            )
        return before, after
    sources = (before.input_crs or before.crs, after.input_crs or after.crs)
    if reprojection.shifts_datum(after.crs, before.crs) or crs.datums_differ(*sources):
        raise InputError(
            f"The scans are in {crs.name_of(sources[0])} and {crs.name_of(sources[1])}, whose "
            "datums differ. Fit both with one --crs, or reproject one first."
        )
    reprojection.check(after.crs, before.crs)
    return before, replace(after, crs=before.crs)


def difference(old: Elevations, new: Elevations) -> tuple[np.ndarray, np.ndarray]:
    """The change in height, and its level of detection at 95%."""
    return new.z - old.z, _95_PERCENT * np.hypot(old.surface_errors, new.surface_errors)


def compare_grounds(before: Ground, after: Ground) -> SurfaceChange:
    before, after = in_one_system(before, after)
    found = _on_lattice(before, after)
    if not len(shared := np.flatnonzero(np.isfinite(found.heights))):
        raise InputError("The two scans have no ground in common. Check their systems.")
    cells, owners = find_regions(found, max(before.spacing, after.spacing))
    regions = _regions(found, cells, owners, before) if len(cells) else ()
    count = min(_REGISTERED, int(found.points[shared].sum()))
    places = found.lattice.middles(np.random.default_rng(0).choice(shared, count))
    cell, (bounds, picture) = found.lattice.side**2, _map(found, shared, cells)
    return SurfaceChange(
        fill=math.fsum(max(region.volume, 0) for region in regions),
        cut=math.fsum(max(-region.volume, 0) for region in regions),
        net=float(np.nansum(found.heights, dtype=float) * cell),
        net_uncertainty=_95_PERCENT * float(np.sqrt(np.nansum(found.variances, dtype=float))),
        area=len(shared) * cell,
        unit=crs.unit_of(before.crs or after.crs),
        shift=misregistration(before, after, places),
        regions=regions,
        bounds=bounds,
        map=picture,
    )


def _on_lattice(before: Ground, after: Ground) -> Difference:
    area, spacing = min(before.area, after.area), min(before.spacing, after.spacing)
    side = np.clip(np.sqrt(area / _USUAL_CELLS), spacing / 3, spacing)
    side = float(max(side, np.sqrt(max(area, before.area / 16, after.area / 16) / _MOST_CELLS)))
    lattice = Lattice.under_all([before.boxes, after.boxes], side)
    values, cell = np.empty((5, len(lattice)), np.float32), side**2
    for start in range(0, len(lattice), _BATCH):
        places = lattice.middles(np.arange(start, min(start + _BATCH, len(lattice))))
        old, new = before.at(places), after.at(places)
        heights, levels = difference(old, new)
        # Each point errs on its own, over the area that it has to itself. Charts that both scans
        # took from the same points do not err apart.
        variances = cell * sum(each.errors**2 * np.maximum(each.areas, cell) for each in (old, new))
        points = cell / np.maximum(old.areas, new.areas)
        ratios = heights / levels, heights / np.hypot(old.errors, new.errors)
        values[:, start : start + _BATCH] = heights, *ratios, variances * (heights != 0), points
    return Difference(lattice, *values)


def _regions(
    found: Difference, cells: np.ndarray, owners: np.ndarray, ground: Ground
) -> tuple[Region, ...]:
    heights, cell = found.heights[cells].astype(float), found.lattice.side**2
    sums, sizes, peaks = np.bincount(owners, heights), np.abs(heights), np.zeros(owners.max() + 1)
    np.maximum.at(peaks, owners, heights * np.sign(sums)[owners])
    moments = [np.bincount(owners, sizes * axis) for axis in found.lattice.middles(cells).T]
    centres = np.transpose(moments / np.bincount(owners, sizes))
    columns = (
        *reprojection.convert(centres, ground.crs, ground.input_crs).T,
        np.bincount(owners) * cell,
        sums * cell,
        _95_PERCENT * np.sqrt(np.bincount(owners, found.variances[cells])),
        np.copysign(peaks, sums),
    )
    return tuple(Region(*row) for row in np.transpose(columns)[np.argsort(-np.abs(sums))].tolist())


def _map(
    found: Difference, shared: np.ndarray, changed: np.ndarray
) -> tuple[tuple[float, ...], np.ndarray]:
    """Each pixel has the largest change within it, so that a small region stays in sight."""
    side = found.lattice.side
    places = found.lattice.middles(shared[:: 1 + 2 * (len(shared) // 2**22)])
    low, high = places.min(axis=0) - side / 2, places.max(axis=0) + side / 2
    pixel = side * np.ceil((high - low).max() / _MAP_SIDE / side)
    picture = np.full(np.ceil((high - low) / pixel - 1e-6).astype(int), np.nan, np.float32)
    changed = changed[np.argsort(np.abs(found.heights[changed]))]
    for where, values in ((places, 0), (found.lattice.middles(changed), found.heights[changed])):
        pixels = ((where - low) / pixel).astype(int).clip(0, np.subtract(picture.shape, 1))
        picture[*pixels.T] = values
    return (*low.tolist(), *(low + pixel * np.array(picture.shape)).tolist()), picture.T[::-1]
