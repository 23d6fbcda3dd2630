"""A cloud once it has been read, and its classes."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.manifold.splits import minimum_points
from tasks.fit.segments import Group, Segments
from tasks.fit.worker import ClassModel, Naming

_Key = TypeVar("_Key")
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class ReadCloud:
    """`left_out` counts the rows that --where did not want."""

    segments: Segments
    naming: Naming
    groups: list[Group]
    rejected: dict[str, int]
    left_out: int

    @property
    def points(self) -> int:
        return count_of(self.groups)


@dataclass(frozen=True)
class ClassGroups:
    """Each class's `fit_id`, in order. `fittable` adds the groups of those with enough points."""

    ids: dict[str | None, str]
    fittable: dict[str | None, tuple[str, list[Group]]]
    per_class: bool
    too_few: InputError

    @classmethod
    def of(cls, cloud: ReadCloud, dim: int | str) -> ClassGroups:
        groups = grouped(cloud.groups, lambda group: group.label)
        labels = sorted(groups, key=lambda label: (label is None, label))
        ids = {label: f"fit-{number:04d}" for number, label in enumerate(labels)}
        fewest = minimum_points(dim if isinstance(dim, int) else 1)
        fittable = {c: (ids[c], groups[c]) for c in labels if count_of(groups[c]) >= fewest}
        too_few = InputError(
            f"No class has enough distinct points for --dim {dim}, which needs {fewest}. "
            "Lower --dim, or leave out --per-class."
            if cloud.segments.per_class
            else f"Only {cloud.points} points are left, and --dim {dim} needs {fewest}."
        )
        if not fittable:
            raise too_few
        return cls(ids, fittable, cloud.segments.per_class, too_few)

    def fits(
        self, models: Mapping[str | None, tuple[Location, dict[str, Any]]]
    ) -> list[ClassModel]:
        """From the file and the description of each class that could be fitted."""
        if not models:
            raise self.too_few
        missing = (None, {"status": "too_small"})
        fits = [ClassModel(name, c, *models.get(c, missing)) for c, name in self.ids.items()]
        for status, words in (
            ("too_small", "Too small to fit"),
            ("pca_fallback", "No orbit beat PCA, whose subspace was kept"),
        ):
            if names := [str(fit.label) for fit in fits if fit.description["status"] == status]:
                which = f": {', '.join(names[:20])}{', …' * (len(names) > 20)}"
                _log.warning("%s%s", words, which if self.per_class else ".")
        return fits


def count_of(groups: Iterable[Group]) -> int:
    return sum(group.size for group in groups)


def grouped(groups: Iterable[Group], key: Callable[[Group], _Key]) -> dict[_Key, list[Group]]:
    found = defaultdict(list)
    for group in groups:
        found[key(group)].append(group)
    return found
