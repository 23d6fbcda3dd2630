"""Parquet with the images inside it, as Hugging Face's `datasets` writes it."""

from __future__ import annotations

import bisect
import itertools
import json
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from orbitlib.locations import Location
from orbitlib.readers.image_sets.entries import Entry, Listing, Reject

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class")


def _image_column(schema: pa.Schema) -> str | None:
    def holds_bytes(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return "bytes" in kind.names
        return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))

    names = [field.name for field in schema if holds_bytes(field.type)]
    return min(names, key=lambda name: name.lower() not in ("image", "img"), default=None)


def holds_images(file: Location) -> bool:
    try:
        with file.open() as source:
            return _image_column(pq.read_schema(source)) is not None
    except pa.ArrowInvalid:
        return False


def list_images(archive: Entry) -> Listing:
    with archive.file.open() as source:
        try:
            file = pq.ParquetFile(source)
            if _image_column(file.schema_arrow) is None:
                reason = "not an image: Parquet without a column of image bytes"
                return Listing(rejects=[Reject(archive.path, reason, False)])
            labels = _labels(file) or [archive.label] * file.metadata.num_rows
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            return Listing(rejects=[Reject(archive.path, f"corrupt or truncated: {error}")])
    entries = [
        Entry(f"{archive.path}#{row}", label, archive.stamp, archive.file, 0, row)
        for row, label in enumerate(labels)
    ]
    return Listing(entries)


def _labels(file: pq.ParquetFile) -> list[str | None] | None:
    schema = file.schema_arrow
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    class_names = {
        column: feature["names"]
        for column, feature in described.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and "names" in feature
    }
    columns = {name.lower(): name for name in schema.names}
    candidates = [columns[name] for name in _LABEL_COLUMNS if name in columns] + list(class_names)
    if not candidates:
        return None
    values = file.read(candidates[:1]).column(0)
    if (names := class_names.get(candidates[0])) and pa.types.is_integer(values.type):
        by_number = dict(enumerate(names))  # −1 marks a withheld label
        return [by_number.get(value) for value in values.to_pylist()]
    return list(values.cast(pa.string()).to_pylist())


def read_images(entries: Iterable[Entry]) -> Iterator[bytes]:
    """The bytes of rising rows of one file. Only their row groups are read, a few rows at once."""
    entries = list(entries)
    with entries[0].file.open() as source:
        file = pq.ParquetFile(source, buffer_size=2**22, pre_buffer=False)
        column = _image_column(file.schema_arrow)
        sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
        starts = list(itertools.accumulate(sizes, initial=0))
        rows = [entry.offset or 0 for entry in entries]
        for group, wanted in itertools.groupby(rows, lambda row: bisect.bisect(starts, row) - 1):
            batches = file.iter_batches(32, [group], [column], use_threads=False)
            first, cells = starts[group], pa.array([])
            for row in wanted:
                while row >= first + len(cells):
                    first, cells = first + len(cells), next(batches).column(0)
                cell = cells[row - first].as_py()
                yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""
