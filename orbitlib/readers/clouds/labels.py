"""Labels in a file of their own, one for each row of the cloud."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from orbitlib.files.locations import Location
from orbitlib.readers.clouds.formats import npy
from orbitlib.readers.clouds.formats.text.spelling import is_number
from orbitlib.readers.clouds.sources import CloudFile
from orbitlib.readers.clouds.table import FormatError, as_text, naming
from orbitlib.readers.lines import csv_fault, lines_of

_BATCH = 2**16
_HEADING = re.compile(
    r"(\w+[ _])?(label|class(e|ification)?|categor(y|ie)|target|species|cluster|group|name)s?"
    r"([ _]?(id|name))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Labels:
    """The values of a labels file from one position on."""

    file: CloudFile
    start: int

    @classmethod
    def aligned(cls, file: CloudFile, rows: int) -> Labels:
        """Check that the file has one label for each row, below a header or not."""
        file.require_content()
        count = filled = repeats = 0
        first, classes = None, Counter[str]()
        with naming(file.location):
            for batch in _batches(file.location):
                first = batch[0] if first is None else first
                repeats += pc.sum(pc.equal(batch, first)).as_py() or 0
                present = pc.indices_nonzero(batch.is_valid())
                filled = count + present[-1].as_py() + 1 if len(present) else filled
                count += len(batch)
                if len(classes) < _BATCH:
                    found = pc.value_counts(batch.drop_null()).flatten()
                    classes.update(dict(zip(*(f.to_pylist() for f in found), strict=True)))
            if file.location.suffix in (".npy", ".parquet", ".pq"):
                filled, repeats = count, 0
            if filled <= rows <= count:
                if repeats == 1 and first is not None and _is_heading(first.as_py(), classes):
                    raise FormatError(
                        f'its first line, "{first.as_py()[:40]}", looks like a header, and then it '
                        f"holds {filled - 1} labels for {rows} rows. Give one label per row, or if "
                        "that line is a label, put a header above it."
                    )
                return cls(file, 0)
            # A first line that recurs is a class, and skipping it would shift every label.
            if filled == rows + 1 and repeats == 1:
                return cls(file, 1)
            raise FormatError(
                f"holds {filled} labels, but the cloud has {rows} rows. Give one label per row."
            )

    def after(self, rows: int) -> Labels:
        return Labels(self.file, self.start + rows)


def _is_heading(first: str, classes: Counter[str]) -> bool:
    """Whether a first line that never recurs is worded like a header, or is unlike the rest."""
    others = {label: count for label, count in classes.items() if label != first}
    if _HEADING.fullmatch(first):
        return not all(map(_HEADING.fullmatch, others))
    if others and not is_number(first) and all(map(is_number, others)):
        return True
    return sum(others.values()) >= max(8, 3 * len(others)) and min(others.values()) > 1


class LabelStream:
    """Hands out consecutive labels, in whatever amounts the blocks of points come."""

    def __init__(self, labels: Labels) -> None:
        labels.file.require_unchanged()
        self._location = labels.file.location
        self._batches = _batches(self._location)
        self._held = pa.array([], pa.string())
        for start in range(0, labels.start, _BATCH):
            self.take(min(_BATCH, labels.start - start))

    def take(self, count: int) -> pa.Array:
        with naming(self._location):
            while len(self._held) < count:
                self._held = pa.concat_arrays([self._held, next(self._batches)])
        taken, self._held = self._held[:count], self._held[count:]
        return taken


def _batches(location: Location) -> Iterator[pa.Array]:
    if location.suffix == ".npy":
        yield from map(as_text, npy.vector_batches(location, _BATCH))
    elif location.suffix in (".parquet", ".pq"):
        with location.open() as file:
            for batch in pq.ParquetFile(file).iter_batches(_BATCH):
                _require_one_column(batch.num_columns)
                yield as_text(batch.column(0))
    else:
        with io.TextIOWrapper(location.open(), encoding="utf-8-sig", newline="") as text:
            values = _cells(lines_of(text), location.suffix)
            while batch := [value.strip() or None for value in islice(values, _BATCH)]:
                yield pa.array(batch, pa.string())


def _cells(lines: Iterator[str], suffix: str) -> Iterator[str]:
    if suffix not in (".csv", ".tsv"):
        yield from lines
        return
    quoted = ""

    def watched() -> Iterator[str]:
        nonlocal quoted
        for line in lines:
            quoted = line if '"' in line else quoted
            yield line

    try:
        for row in csv.reader(watched(), delimiter="," if suffix == ".csv" else "\t", strict=True):
            _require_one_column(1 + sum(bool(cell.strip()) for cell in row[1:]))
            yield row[0] if row else ""
    except csv.Error as error:
        raise FormatError(f"has {csv_fault(error, quoted)}.") from None


def _require_one_column(count: int) -> None:
    if count != 1:
        raise FormatError(f"has {count} columns. Save the labels alone, without an index.")
