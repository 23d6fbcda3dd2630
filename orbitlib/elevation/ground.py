"""One scan's surfaces as a height at each place, in a chosen reference system."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from orbitlib.elevation import crs, reprojection
from orbitlib.elevation.bridges import COMPASS, Bridges
from orbitlib.errors import InputError
from orbitlib.manifold.fitted import Elevations

if TYPE_CHECKING:
    from orbitlib.manifold import OrbitAtlas

_INLAND = 1000


@dataclass(frozen=True, eq=False)
class Ground:
    """A scan's heights in the system `crs`. Of several layers, it takes the highest. Its holes
    have no heights, unless it `is_bridged`."""

    atlases: Sequence[OrbitAtlas]
    crs: str | None
    is_bridged: bool = False

    @classmethod
    def of(cls, fits: Sequence[Any], name: str) -> Ground:
        """The ground of these fits, in their own system. An error calls them `name`."""
        if not fits or not all(getattr(fit, "has_heights", False) for fit in fits):
            raise InputError(
                f"{name} has no heights. They need an atlas of x, y and z from this release: "
                "fit the scan again, without --dim."
            )
        return cls(fits, crs.upright(fits[0].crs_))

    @property
    def input_crs(self) -> str | None:
        return self.atlases[0].input_crs_

    @property
    def has_layers(self) -> bool:
        return len(self.atlases) > 1 or not self.atlases[0].is_terrain

    def at(self, places: np.ndarray) -> Elevations:
        own = self.atlases[0].crs_
        places = np.nan_to_num(reprojection.convert(places, self.crs, own), posinf=1e300)
        found = np.array(self._seen(places))
        if self._bridges:
            unseen = np.flatnonzero(np.isnan(found[0]))
            rows, bridged = self._bridges.at(places[unseen])
            found[:, unseen[rows]] = bridged
        across, up = self._scales
        return Elevations(*found * np.array([up, up, up, across**2, across**2])[:, None])

    def _seen(self, places: np.ndarray) -> Elevations:
        """In the atlases' own system."""
        found = np.full((5, len(places)), np.nan)
        for atlas in self.atlases:
            layer = np.array(atlas.surface.elevations(places))
            layer[0] *= -1 if crs.has_depths(atlas.crs_) else 1  # as older releases fitted them
            layer[1:3] *= max(atlas.calibration_ or 1, 1)
            found = np.where((layer[0] > found[0]) | np.isnan(found[0]), layer, found)
        return Elevations(*found)

    @cached_property
    def _bridges(self) -> Bridges | None:
        if not self.is_bridged:
            return None
        each = (atlas.surface.shores() for atlas in self.atlases)
        places, steps = map(np.concatenate, zip(*each, strict=True))
        around = places + 1.5 * steps[:, None] * np.insert(COMPASS, 0, 0, axis=0)[:, None]
        is_seen = np.isfinite(self._seen(around.reshape(-1, 2)).z).reshape(5, -1)
        if len(shore := places[is_seen[0] & ~is_seen.all(axis=0)]) < 4:
            return None
        inland, across = self.atlases[0].sample(_INLAND, 0)[:, :2], self._scales[0]
        return Bridges(self._seen, shore, inland, self.spacing / across, self.area / across**2)

    @property
    def _scales(self) -> tuple[float, float]:
        """From the atlases' unit to those of `crs`."""
        if self.crs is None or (own := self.atlases[0].crs_) is None:
            return 1.0, 1.0
        across, up = (
            a.metres / b.metres for a, b in zip(*map(crs.units_of, (own, self.crs)), strict=True)
        )
        return across, up

    @cached_property
    def boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest corners (n, 2) of boxes that hold all of the scan."""
        boxes = [atlas.surface.footprints for atlas in self.atlases]
        low, high = np.concatenate(boxes + ([self._bridges.boxes] if self._bridges else []), axis=1)
        own = (low + side * (high - low) for side in np.indices((2, 2)).reshape(2, -1).T)
        corners = [reprojection.convert(each, self.atlases[0].crs_, self.crs) for each in own]
        return np.min(corners, axis=0), np.max(corners, axis=0)

    @property
    def bounds(self) -> np.ndarray:
        return np.array([self.boxes[0].min(axis=0), self.boxes[1].max(axis=0)])

    @property
    def spacing(self) -> float:
        """The usual distance between its points."""
        return min(atlas.surface.spacing for atlas in self.atlases) * self._scales[0]

    @property
    def area(self) -> float:
        return sum(atlas.surface.area for atlas in self.atlases) * self._scales[0] ** 2
