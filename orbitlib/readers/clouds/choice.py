"""Which columns are the coordinates, the label and the id."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from orbitlib.readers.clouds.headings import (
    brackets_of,
    has_letters,
    headed_axes,
    in_map_order,
    key_of,
    meaning_of,
    spatial_axes,
)
from orbitlib.readers.clouds.table import Column, FormatError, Request, Table, listing

SOURCE = "source"
_AXES = "named as axes"


@dataclass(frozen=True)
class Choice:
    """One file's columns. `label` is `None` when there is none, or when it is the file's name."""

    coordinates: tuple[Column, ...]
    label: str | None
    id: str | None
    reason: str
    is_in_order: bool = False
    """They are east, north and up as they stand, whatever they are called."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.coordinates)

    @property
    def is_spatial(self) -> bool:
        """Whether these are coordinates that a reference system would apply to."""
        return has_letters(self.names) or bool(headed_axes(self.names))

    @property
    def headings(self) -> list[str]:
        """The names of the columns for east, north and any up, where those are headed so."""
        return [self.names[axis] for axis in headed_axes(self.names)]

    @cached_property
    def axes(self) -> list[int]:
        axes = spatial_axes(self.names, [column.width for column in self.coordinates])
        return sorted(axes) if self.is_in_order else axes

    @property
    def request(self) -> Request:
        texts = tuple(name for name in (self.label, self.id) if name is not None)
        return Request(self.names, texts, sum(column.width for column in self.coordinates))


def choose(table: Table, names: Sequence[str] | None, label: str | None, id: str | None) -> Choice:
    """The named columns, or else the first of the default rules that applies."""
    if label == SOURCE and all(column.name != SOURCE for column in table.columns):
        label = None
    label = None if label is None else _find_text(table, label, "--label")
    id = None if id is None else _find_text(table, id, "--id")
    if names is not None:
        taken = [_find_coordinate(table, name) for name in names]
        reason = "as asked"
        if len(set(taken)) < len(taken):
            raise FormatError("--columns names a column twice. Name each one once.")
    elif table.axes is not None:
        if not table.axes:
            raise FormatError("its geometries are not points. Export points, or pass --columns.")
        # Points in a plane often have their heights in a column of their own.
        heights = [c for c in table.columns if key_of(c.name) == "z" and c.kind == "number"]
        taken = [_find(table, name, "--columns") for name in table.axes]
        taken, reason = (taken + heights)[:3], "the file's geometry"
    else:
        taken, reason = _by_default([c for c in table.columns if c.name not in (label, id)])
        if not taken:
            raise FormatError(
                f"no column holds coordinates; it has {_inventory(table)}. "
                "Name numeric columns with --columns."
            )
        if table.needs_axes and reason != _AXES:
            is_packed = any(column.name == "packed_position" for column in taken)
            raise FormatError(
                "is a compressed splat, whose positions are packed. Export it as a plain PLY."
                if is_packed
                else f"has no x, y and z, but {_inventory(table)}. "
                "Name the coordinates with --columns."
            )
        ambiguous = [table.columns.index(column) for column in taken if column.may_count]
        if ambiguous and (table.numbered or reason != _AXES):
            raise FormatError(
                f'column "{ambiguous[0] if table.numbered else table.columns[ambiguous[0]].name}" '
                "may hold point numbers or a coordinate; it has "
                f"{_inventory(table)}. Name the coordinates with --columns."
            )
        if len({column.name for column in taken}) < len(taken):
            raise FormatError("two columns have the same name. Rename one of them.")
    if table.numbered and names is None and reason == _AXES:
        after = (
            " after the point numbers"
            if taken[0] != table.columns[0] and table.columns[0].counter
            else ""
        )
        reason = f"the first three numeric columns{after}, as there is no header"
    elif table.numbered:
        reason += "; columns are numbered from 0"
    # Many countries call the northing x, and `--columns y,x,z` is how a user says so.
    is_swapped = [key_of(column.name) for column in taken[:2]] == ["y", "x"] and not table.crs
    return Choice(tuple(taken), label, id, reason, table.numbered or is_swapped)


def agree(table: Table, first: Choice, label: str | None, id: str | None) -> Choice:
    """The default columns of a further file, in the order of the first file's."""
    own = choose(table, None, label, id)
    # A counter or an empty column is judged by a sample, so it may look so in one file only.
    wanted = {key_of(name) for name in first.names}
    present = {key_of(column.name) for column in table.columns}
    if not {key_of(name) for name in own.names} <= wanted <= present:
        raise FormatError(
            f"its coordinates are {listing(own.names)}, but the first file's are "
            f"{listing(first.names)}. Name the columns that they share with --columns."
        )
    return choose(table, first.names, label, id)


def _inventory(table: Table) -> str:
    return listing([column.name for column in table.columns], limit=40)


def _by_default(columns: list[Column]) -> tuple[list[Column], str]:
    axes = [[column for column in columns if key_of(column.name) == axis] for axis in "xyz"]
    if all(axes) and not any(column.is_vector for found in axes for column in found):
        for found in axes:
            if len(found) > 1:
                raise FormatError(
                    f"{listing([column.name for column in found])} could each be an axis. "
                    "Give them distinct names, and choose with --columns."
                )
        return [_require_numeric(found[0]) for found in axes], _AXES
    numbers = [column for column in columns if column.kind == "number" and not column.counter]
    if headed := _headed_as_map(columns):
        return headed, _AXES
    declared = max((column.width for column in columns if column.kind == "list"), default=0)
    lists = [c for c in columns if c.kind == "list" or (c.holds_vectors and c.width > declared)]
    if len(lists) == 1 and lists[0].holds_vectors and lists[0].width <= len(numbers):
        raise FormatError(
            f'the coordinates may be the vectors in column "{lists[0].name}", or the numbers in '
            f"{listing([column.name for column in numbers])}. Choose with --columns."
        )
    if len(lists) == 1:
        return lists, "the only list column"
    if lists:
        raise FormatError(
            f"has several list columns: {listing([column.name for column in lists])}. "
            "Choose one with --columns."
        )
    left_out = {
        "row counter": [column.name for column in columns if column.counter],
        "not numeric": [column.name for column in columns if column.kind != "number"],
    }
    notes = [f"; {why}: {listing(names, 5)}" for why, names in left_out.items() if names]
    order = in_map_order([column.name for column in numbers])
    if len(numbers) <= 3:
        numbers.sort(key=lambda column: order.index(column.name))
    return numbers, "every numeric column" + "".join(notes)


def _headed_as_map(columns: list[Column]) -> list[Column]:
    """The columns for east, north and up, unless they are a few features among many."""
    numbers = [column for column in columns if column.kind == "number"]
    axes = [numbers[axis] for axis in headed_axes([column.name for column in numbers])]
    if len(axes) < 3:
        return []
    others = sum(c.width for c in columns if c.is_vector or (c.kind == "number" and not c.counter))
    return axes if meaning_of(axes[0].name) == "easting" or others <= 6 else []


def _find(table: Table, name: str, flag: str) -> Column:
    found = [column for column in table.columns if column.name == name]
    if not found and table.numbered and name.strip().isdecimal():
        found = list(table.columns[int(name) : int(name) + 1])
    if not found:
        # A unit may be left out, but `x (ft)` must never stand in for `x (m)`.
        found = [
            column
            for column in table.columns
            if key_of(column.name) == key_of(name)
            and brackets_of(name) in ([], brackets_of(column.name))
        ]
    if not found:
        raise FormatError(
            f'no column "{name}"; it has {_inventory(table)}. Pass one of those to {flag}.'
        )
    if len(found) > 1:
        raise FormatError(f'several columns are called "{name}". Give them distinct names.')
    return found[0]


def _find_coordinate(table: Table, name: str) -> Column:
    return _require_numeric(_find(table, name, "--columns"))


def _require_numeric(column: Column) -> Column:
    if column.kind in ("text", "other") and not column.holds_vectors:
        raise FormatError(
            f'column "{column.name}" does not hold plain numbers. '
            "Convert it, or choose others with --columns."
        )
    return column


def _find_text(table: Table, name: str, flag: str) -> str:
    column = _find(table, name, flag)
    if column.kind == "other" or (column.kind == "list" and column.width != 1):
        raise FormatError(
            f'column "{column.name}" does not hold one number or string per row '
            f"(pickled objects are never loaded). Convert it, or pass another to {flag}."
        )
    return column.name
