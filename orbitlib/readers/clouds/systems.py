"""Which reference system each file of a cloud is in, and whether the files belong together."""

from __future__ import annotations

import math
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orbitlib.elevation import crs, reprojection
from orbitlib.errors import InputError
from orbitlib.readers.clouds.choice import Choice
from orbitlib.readers.clouds.headings import headed_axes, meaning_of, unit_of
from orbitlib.readers.clouds.no_data import without_no_data
from orbitlib.readers.clouds.sources import CloudFile
from orbitlib.readers.clouds.table import Table, naming

_NEAR = 100_000
"""In metres. A file that states no system must lie this near to one that does."""


@dataclass(frozen=True)
class Tile:
    file: CloudFile
    table: Table
    choice: Choice

    @cached_property
    def stated(self) -> str | None:
        """By the file itself, or by a .prj file beside it."""
        names = [column.name for column in self.table.columns]
        if not self.choice.is_spatial and (self.table.crs or headed_axes(names)):
            return None  # its places are in other columns
        if self.table.crs or not (self.choice.is_spatial or self.choice.axes):
            return self.table.crs
        file = self.file.location
        for suffix in (".prj", ".PRJ"):
            with naming(sidecar := file.at(posixpath.splitext(file.path)[0] + suffix)):
                if (info := sidecar.info()).is_file and info.size < 2**20:
                    return crs.normalised(sidecar.read().decode("utf-8-sig", "replace"))
        return None

    def first_points(self) -> np.ndarray:
        """The usable ones of its first block that has any, as east, north and any up."""
        axes = self.choice.axes
        with naming(self.file.location):
            for block in self.table.blocks(self.choice.request, None) if axes else ():
                points = without_no_data(block, axes).points[:, axes]
                if len(points := points[np.isfinite(points).all(axis=1)]):
                    return points
        return np.empty((0, len(axes)))

    @cached_property
    def place(self) -> np.ndarray | None:
        """The middle of its first points."""
        return np.median(points, axis=0) if len(points := self.first_points()) else None

    @property
    def holds_depths(self) -> bool:
        """By its heading. Depths that are written as negative numbers are heights already."""
        is_headed = "depth" in map(meaning_of, self.choice.headings)
        return is_headed and self.place is not None and self.place[2] > 0

    def require_within(self, system: str | None) -> None:
        """Refuse coordinates that cannot be this system's."""
        if system is None or (place := self.place) is None:
            return
        found = f"{self.file.location}: at ({place[0]:.7g}, {place[1]:.7g})"
        is_headed = "longitude" in map(meaning_of, self.choice.headings)
        if is_headed and np.abs(place[:2]).max() <= 360 and not crs.is_in_degrees(system):
            raise InputError(
                f"{found} it is in degrees, and {crs.name_of(system)} is not. Give its own system, "
                "such as EPSG:4326, to --crs or in a .prj file beside it."
            )
        is_in_order = self.choice.axes[0] < self.choice.axes[1]
        if is_in_order and not self.table.crs and reprojection.is_transposed(system, place):
            raise InputError(
                f"{found} it is far outside {crs.name_of(system)}, and its northing or latitude "
                "seems to come first. Head its columns Northing and Easting, or Latitude and "
                "Longitude, or give --columns with the eastward one first."
            )

    def shift(self, system: str | None, target: str | None) -> reprojection.DatumShift | None:
        """The change of datum that converting it takes, if any. A coarse one is refused."""
        if system is None or target is None or not reprojection.shifts_datum(system, target):
            return None
        if not len(points := self.first_points()):
            return None
        shift = reprojection.DatumShift.of(points, system, target)
        shift.check()
        return shift


def systems_of(tiles: Sequence[Tile], given: str | None) -> tuple[list[str | None], str | None]:
    """Each file's system, and the one that they are read in. `given` is that of --crs."""
    known = {tile.stated: tile for tile in tiles[::-1] if tile.stated}
    if given is None:
        common = _agreed(known)
        if common and (crs.mixes_units(common) or crs.has_depths(common)):
            for tile in (t for t in tiles if not t.stated or crs.axes_of(t.stated) < 3):
                raise InputError(
                    f"{tile.file.location} does not state the unit of its heights, and "
                    f"{known[common].file.name} has them in {crs.units_of(common)[1].symbol}"
                    f"{' of depth' if crs.has_depths(common) else ''}. State its system with --crs."
                )
        systems = [common] * len(tiles)
    else:
        given = _checked(given, tiles[0].choice)
        systems = [_completed(tile.stated, given) for tile in tiles]
        common = _with_heights(given, list(known))
    if common and crs.axes_of(common):
        is_first, are_depths = systems[0] == common, any(tile.holds_depths for tile in tiles)
        systems = [_as_headed(str(s), t, are_depths) for s, t in zip(systems, tiles, strict=True)]
        common = str(systems[0]) if is_first else common
        for system in set(systems):
            reprojection.check(str(system), common)
    if common and known:
        _require_near(tiles, systems, common)
    return systems, common


def _as_headed(system: str, tile: Tile, are_depths: bool) -> str:
    """With what the heading of its third axis adds, as `Depth` and `Elevation (ft)` do."""
    if len(tile.choice.headings) < 3 or crs.is_earth_centred(system):
        return system
    heading, is_open = tile.choice.headings[2], crs.axes_of(system) < 3
    unit = unit_of(heading) if is_open else None
    if unit and not math.isclose(unit.metres, crs.units_of(system)[1].metres, rel_tol=1e-5):
        system = crs.joined(*crs.parts_of(system), None, unit)
    return crs.pointing(system, "down") if are_depths and meaning_of(heading) == "depth" else system


def _agreed(known: dict[str, Tile]) -> str | None:
    """The fullest definition of the one system that the files state."""
    systems = list(known)[::-1]
    for number, system in enumerate(systems):
        for other in (other for other in systems[:number] if crs.differ(system, other)):
            raise InputError(
                f"{known[system].file.location} is in {crs.name_of(system)}, but "
                f"{known[other].file.name} is in {crs.name_of(other)}. Choose the system to work "
                "in with --crs, or fit them separately."
            )
    return max(systems, key=crs.axes_of, default=None)


def _checked(given: str, choice: Choice) -> str:
    if not (system := crs.normalised(given)) or crs.axes_of(system) < 2:
        raise InputError(f'--crs: "{given[:100]}" is no reference system. Give one like EPSG:2994.')
    if not choice.axes:
        raise InputError("--crs needs x and y among the coordinates. Choose them with --columns.")
    return system


def _completed(stated: str | None, given: str) -> str:
    """`given` supplies what a file leaves open: all of it, the map, or the heights."""
    if stated is None or not crs.axes_of(stated):
        return given
    if crs.parsed(stated).is_engineering:
        return crs.joined(*crs.parts_of(given), *crs.units_of(stated))
    return given if crs.axes_of(stated) < 3 and not crs.differ(stated, given) else stated


def _with_heights(given: str, stated: list[str]) -> str:
    """A system that leaves its heights open keeps the files' vertical datum."""
    verticals = (crs.parts_of(system)[1] for system in stated if crs.is_on_earth(system))
    vertical = next((each for each in verticals if each is not None), None)
    if vertical is None or crs.axes_of(given) > 2:
        return given
    return crs.joined(crs.parts_of(given)[0], vertical, None, crs.units_of(given)[0])


def _require_near(tiles: Sequence[Tile], systems: Sequence[str | None], common: str) -> None:
    def places(stated: bool) -> list[tuple[Tile, np.ndarray]]:
        return [
            (tile, reprojection.convert(tile.place[None], system, common)[0])
            for tile, system in zip(tiles, systems, strict=True)
            if bool(tile.stated) == stated and tile.place is not None
        ]

    if not (open_ones := places(False)) or not (others := places(True)):
        return
    across = crs.units_of(common)[0].metres
    metres = reprojection.METRES_A_DEGREE if crs.is_in_degrees(common) else across
    for tile, place in open_ones:
        if min(np.linalg.norm((place - other)[:2]) for _, other in others) * metres > _NEAR:
            raise InputError(
                f"{tile.file.location} states no reference system, and at ({place[0]:.7g}, "
                f"{place[1]:.7g}) it is far from the files in {crs.name_of(common)}. Put a .prj "
                "file with its own system beside it, or fit it separately."
            )
