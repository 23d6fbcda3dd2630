"""`compare_surfaces`: the volumes between two scans of one site."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from orbitlib.elevation import crs, reprojection
from orbitlib.elevation.ground import Ground
from orbitlib.elevation.regions import Difference, Lattice, find_regions
from orbitlib.elevation.registration import Registration, register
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
    `peak` is the largest change in height. Over `unseen_area`, a scan's heights were bridged."""

    x: float
    y: float
    area: float
    volume: float
    volume_uncertainty: float
    peak: float
    unseen_area: float


@dataclass(frozen=True)
class SurfaceChange:
    """docs/surveys.md defines these. `regions` come largest first, and `shift` and `tilt` are None
    unless the scans look misregistered. `map` is the regions' change seen from above, north first,
    between the corners `bounds`; it is NaN outside the shared area."""

    fill: float
    cut: float
    net: float
    net_uncertainty: float
    area: float
    unseen_area: float
    unit: str | None
    shift: tuple[float, ...] | None
    tilt: tuple[float, ...] | None
    regions: tuple[Region, ...]
    bounds: tuple[float, ...] = field(repr=False)
    map: np.ndarray = field(repr=False, compare=False)


def compare_surfaces(before: OrbitAtlas, after: OrbitAtlas) -> SurfaceChange:
    """What changed from one fitted surface to the other, over the area that both cover."""
    return compare_grounds(
        Ground.of([before], "The first fit"), Ground.of([after], "The second fit")
    )


def in_one_system(before: Ground, after: Ground) -> tuple[Ground, Ground]:
    """Both in the first's system, with their holes bridged. A change of datum is refused, since its
    error would pass for movement."""
    before, after = (replace(ground, is_bridged=True) for ground in (before, after))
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
    lattice = _lattice(before, after)
    measured, cell = _on_lattice(lattice, before, after), lattice.side**2
    if not len(shared := np.flatnonzero(np.isfinite(measured.heights))):
        raise InputError("The two scans have no ground in common. Check their systems.")
    whole = {
        "net": float(np.nansum(measured.heights, dtype=float) * cell),
        "net_uncertainty": _95_PERCENT * float(np.sqrt(np.nansum(measured.variances, dtype=float))),
        "area": len(shared) * cell,
        "unseen_area": float(measured.is_unseen.sum() * cell),
    }
    count = int(np.clip(measured.points[shared].sum(), 1, _REGISTERED))
    places = lattice.middles(np.random.default_rng(0).choice(shared, count))
    registration = register(before, after, places)
    found = measured
    if registration.slide.any():
        found = _on_lattice(lattice, before, after, registration.slide)
    for cells in _batches(lattice):
        found.heights[cells] -= registration.terms(lattice.middles(cells)) @ registration.plane
    cells, owners = find_regions(found, max(before.spacing, after.spacing))
    regions = _regions(found, cells, owners, before, registration) if len(cells) else ()
    bounds, picture = _map(found, shared, cells)
    return SurfaceChange(
        fill=math.fsum(max(region.volume, 0) for region in regions),
        cut=math.fsum(max(-region.volume, 0) for region in regions),
        **whole,
        unit=crs.unit_of(before.crs or after.crs),
        shift=registration.shift,
        tilt=registration.tilt,
        regions=regions,
        bounds=bounds,
        map=picture,
    )


def _lattice(before: Ground, after: Ground) -> Lattice:
    area, spacing = min(before.area, after.area), min(before.spacing, after.spacing)
    side = np.clip(np.sqrt(area / _USUAL_CELLS), spacing / 3, spacing)
    side = float(max(side, np.sqrt(max(area, before.area / 16, after.area / 16) / _MOST_CELLS)))
    return Lattice.under_all([before.boxes, after.boxes], side)


def _batches(lattice: Lattice) -> Iterator[np.ndarray]:
    for start in range(0, len(lattice), _BATCH):
        yield np.arange(start, min(start + _BATCH, len(lattice)))


def _on_lattice(
    lattice: Lattice, before: Ground, after: Ground, slide: np.ndarray | float = 0
) -> Difference:
    """The second scan is read `slide` further on."""
    values, cell = np.empty((5, len(lattice)), np.float32), lattice.side**2
    is_unseen = np.empty(len(lattice), bool)
    for cells in _batches(lattice):
        places = lattice.middles(cells)
        scans = before.at(places), after.at(places + slide)
        heights, levels = difference(*scans)
        errors = np.sqrt(sum(each.variances() / each.areas for each in scans))
        # A cell is read at one place, however many points it holds.
        shares = [each._replace(areas=np.maximum(each.areas, cell)).variances() for each in scans]
        # Charts that both scans took from the same points do not err apart.
        variances = cell * sum(shares) * (heights != 0)
        points = cell / np.maximum(*(each.areas for each in scans))
        values[:, cells] = heights, levels, errors, variances, points
        is_unseen[cells] = sum(each.gaps for each in scans) > 0
    heights, levels, errors, variances, points = values
    return Difference(lattice, heights, levels, errors, variances, points, is_unseen)


def _regions(
    found: Difference,
    cells: np.ndarray,
    owners: np.ndarray,
    ground: Ground,
    registration: Registration,
) -> tuple[Region, ...]:
    heights, cell = found.heights[cells].astype(float), found.lattice.side**2
    sums, sizes, peaks = np.bincount(owners, heights), np.abs(heights), np.zeros(owners.max() + 1)
    np.maximum.at(peaks, owners, heights * np.sign(sums)[owners])
    places = found.lattice.middles(cells)
    moments = [np.bincount(owners, sizes * axis) for axis in places.T]
    # The plane that was taken out errs too, and alike all over a region.
    terms = cell * np.array([np.bincount(owners, each) for each in registration.terms(places).T])
    variances = np.einsum("an,ab,bn->n", terms, registration.covariance, terms)
    variances += np.bincount(owners, found.variances[cells])
    centres = np.transpose(moments / np.bincount(owners, sizes))
    columns = (
        *reprojection.convert(centres, ground.crs, ground.input_crs).T,
        np.bincount(owners) * cell,
        sums * cell,
        _95_PERCENT * np.sqrt(variances),
        np.copysign(peaks, sums),
        np.bincount(owners, found.is_unseen[cells]) * cell,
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
