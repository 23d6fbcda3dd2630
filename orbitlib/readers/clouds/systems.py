"""Which reference system each file of a cloud is in, and whether the files belong together."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from orbitlib.elevation import crs, reprojection
from orbitlib.errors import InputError
from orbitlib.readers.clouds.choice import Choice
from orbitlib.readers.clouds.sources import CloudFile
from orbitlib.readers.clouds.table import Table, naming

_NEAR = 100_000
"""In metres. A file that states no system must lie this near to one that does."""
_METRES_A_DEGREE = 111_000


@dataclass(frozen=True)
class Tile:
    file: CloudFile
    table: Table
    choice: Choice

    @cached_property
    def stated(self) -> str | None:
        """By the file itself, or by a .prj file beside it."""
        if not self.choice.is_spatial or self.table.crs:
            return self.table.crs if self.choice.is_spatial else None
        file = self.file.location
        sidecar = file.at(f"{posixpath.splitext(file.path)[0]}.prj")
        with naming(sidecar):
            is_there = (info := sidecar.info()).is_file and info.size < 2**20
            text = sidecar.read().decode("utf-8-sig", "replace") if is_there else ""
        return crs.normalised(text)

    @cached_property
    def place(self) -> np.ndarray | None:
        """The middle of its first points, as (x, y)."""
        with naming(self.file.location):
            for block in self.table.blocks(self.choice.request, None) if self.choice.axes else ():
                places = block.points[:, self.choice.axes[:2]]
                if len(places := places[np.isfinite(places).all(axis=1)]):
                    return np.asarray(np.median(places, axis=0))
        return None


def systems_of(tiles: Sequence[Tile], given: str | None) -> tuple[list[str | None], str | None]:
    """Each file's system, and the one that they are read in. `given` is that of --crs."""
    known = {tile.stated: tile for tile in tiles[::-1] if tile.stated}
    if given is None:
        common = _agreed(known)
        if common and crs.mixes_units(common):
            for tile in (t for t in tiles if not t.stated or crs.axes_of(t.stated) < 3):
                raise InputError(
                    f"{tile.file.location} does not state the unit of its heights, and "
                    f"{known[common].file.name} has them in {crs.units_of(common)[1].symbol}. "
                    "State its system with --crs."
                )
        systems = [common] * len(tiles)
    else:
        given = _checked(given, tiles[0].choice)
        systems = [_completed(tile.stated, given) for tile in tiles]
        common = _with_heights(given, list(known))
        for system in set(systems):
            reprojection.check(str(system), common)
    if common and known:
        _require_near(tiles, systems, common)
    return systems, common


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
    metres = _METRES_A_DEGREE if crs.is_in_degrees(common) else crs.units_of(common)[0].metres
    for tile, place in open_ones:
        if min(np.hypot(*(place - other)) for _, other in others) * metres > _NEAR:
            raise InputError(
                f"{tile.file.location} states no reference system, and at ({place[0]:.7g}, "
                f"{place[1]:.7g}) it is far from the files in {crs.name_of(common)}. Put a .prj "
                "file with its own system beside it, or fit it separately."
            )
