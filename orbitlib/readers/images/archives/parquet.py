"""Parquet with the images inside it, as Hugging Face's `datasets` writes it."""

from __future__ import annotations

import bisect
import contextlib
import io
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from orbitlib.errors import InputError, UnusableImage
from orbitlib.files.locations import Location, is_storage_error
from orbitlib.readers.images.entries import (
    GAP_BYTES,
    LABEL_NAMES,
    MEMBERS,
    RANGE_BYTES,
    Entry,
    Read,
    read_range,
)
from orbitlib.readers.images.labels import FOLDERS

_STREAMED_BYTES = 4 * RANGE_BYTES
"""A larger row group is not held in memory whole."""


class _Window(io.RawIOBase):
    """A file of which only one range of bytes is held, in memory.

    Reading from it cannot fail for the storage's sake, so any error of pyarrow's means damage.
    """

    def __init__(self, content: bytes, start: int) -> None:
        self._content, self._start = io.BytesIO(content), start

    def seek(self, place: int, whence: int = 0) -> int:
        self._content.seek(place if whence else max(place - self._start, 0), whence)
        return self.tell()

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._start + self._content.tell()

    def read(self, count: int = -1) -> bytes:
        return self._content.read(count)


@dataclass(frozen=True)
class _Layout:
    """Where a Parquet file keeps its rows. `starts` are the row groups' first rows."""

    file: Location
    stamp: str
    metadata: pq.FileMetaData
    schema: pa.Schema
    starts: list[int]

    def chunks(self, group: int, column: str) -> list[pq.ColumnChunkMetaData]:
        every = map(self.metadata.row_group(group).column, range(self.metadata.num_columns))
        return [chunk for chunk in every if f"{chunk.path_in_schema}.".startswith(f"{column}.")]

    def span(self, group: int, column: str) -> tuple[int, int]:
        """The bytes that hold a column of a row group."""
        if not (chunks := self.chunks(group, column)):
            raise UnusableImage(f"corrupt or truncated: row group {group} lacks a column")
        firsts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
        ends = (at + chunk.total_compressed_size for at, chunk in zip(firsts, chunks, strict=True))
        return min(firsts), max(ends)

    def runs(self, groups: Sequence[int], column: str) -> Iterator[tuple[list[int], int, int]]:
        """Groups that lie near enough to be read in one range, with its start and end."""
        run: list[int] = []
        start = end = 0
        for group in groups:
            first, last = self.span(group, column)
            if run and not (0 <= first - end <= GAP_BYTES and last - start <= RANGE_BYTES):
                yield run, start, end
                run = []
            start, end = start if run else first, last
            run.append(group)
        if run:
            yield run, start, end

    def cells(self, run: list[int], start: int, end: int, column: str) -> Iterator[Any]:
        """Each group's column, or an `UnusableImage` if it is damaged."""
        # pyarrow reads a little past a chunk's stated end, for the sake of old writers.
        window = _Window(read_range(self.file, self.stamp, start, end) + bytes(128), start)
        file = pq.ParquetFile(window, metadata=self.metadata, pre_buffer=False)
        for group in run:
            try:
                cells = file.read_row_group(group, [column], use_threads=False).column(0)
                cells.validate(full=True)
                if len(cells) != self.starts[group + 1] - self.starts[group]:
                    raise IndexError(f"row group {group} lacks rows")
                yield cells
            except (pa.ArrowException, OSError, LookupError) as error:
                yield _damaged(error)

    def whole(self, groups: Sequence[int], column: str) -> Iterator[pa.ChunkedArray]:
        for run in self.runs(groups, column):
            for cells in self.cells(*run, column):
                if isinstance(cells, UnusableImage):
                    raise cells
                yield cells


def _damaged(error: Exception) -> UnusableImage:
    return UnusableImage(f"corrupt or truncated: {str(error).strip().splitlines()[0]}")


@lru_cache(maxsize=16)
def _layout(file: Location, stamp: str) -> _Layout:
    with file.open() as source:
        size = source.size()
        start = max(size - 2**14, 0)
        tail = source.read_at(size - start, start) if size else b""
        # The footer's length comes before the closing magic.
        needed = max(int.from_bytes(tail[-8:-4], "little") + 8, len(tail))
        if len(tail) < needed <= size and tail.endswith(b"PAR1"):
            tail = source.read_at(needed, size - needed)
    try:
        parquet = pq.ParquetFile(pa.BufferReader(tail))
        sizes = (parquet.metadata.row_group(n).num_rows for n in range(parquet.num_row_groups))
        starts = list(itertools.accumulate(sizes, initial=0))
        if not (0 <= starts[-1] <= 1000 * size and starts == sorted(starts)):
            raise OSError(f"it claims {starts[-1]} rows")
        _check_chunks(parquet.metadata, size)
        return _Layout(file, stamp, parquet.metadata, parquet.schema_arrow, starts)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise _damaged(error) from None


class _Unread(_Window):
    def read(self, count: int = -1) -> bytes:
        raise EOFError


def _check_chunks(metadata: pq.FileMetaData, size: int) -> None:
    """Raise if a chunk's statistics contradict the schema.

    Asking pyarrow for such a chunk aborts the process, but planning a read raises an exception.
    """
    with contextlib.suppress(EOFError):
        pq.ParquetFile(_Unread(b"", size), metadata=metadata, pre_buffer=True).read(None, False)


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return "bytes" in kind.names
    return bool(kind in (pa.binary(), pa.large_binary(), pa.binary_view()))


def _image_column(schema: pa.Schema) -> str | None:
    def rank(name: str) -> tuple[bool, bool]:
        is_target = any(word in name for word in ("mask", "label", "annotation", "seg"))
        return name not in ("image", "img"), is_target

    names = [field.name for field in schema if _holds_bytes(field.type)]
    return min(names, key=lambda name: rank(name.lower()), default=None)


def holds_images(file: Location) -> bool:
    try:
        with file.open() as source:
            return _image_column(pq.read_schema(source)) is not None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if is_storage_error(error):
            raise
        return False


def hive_keys(path: str) -> dict[str, str]:
    """The values in a path's Hive folders, such as `label=a%20b`."""
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder[1:])
    return {unquote(key).lower(): unquote(value) for key, value in pairs}


def partition_label(values: dict[str, str], label_column: str | None) -> str | None:
    """The label among the values of Hive folders."""
    others = [key for key in values if key != "split"]
    keys = [label_column.lower()] if label_column else [*LABEL_NAMES, *others[: len(others) == 1]]
    value = next((values[key] for key in keys if key in values), None)
    return None if value == "__HIVE_DEFAULT_PARTITION__" else value


def first_images(archive: Entry) -> Iterator[Entry]:
    """Its rows one by one, without labels, from the footer alone."""
    try:
        layout = _layout(archive.file, archive.stamp)
    except UnusableImage:
        return
    for row in range(layout.starts[-1] if _image_column(layout.schema) else 0):
        yield archive._replace(path=f"{archive.path}#{row}", label=None, offset=row)


def members(archive: Entry, label_column: str | None, alive: Callable[[], None]) -> pa.Table:
    try:
        layout = _layout(archive.file, archive.stamp)
        if (column := _image_column(layout.schema)) is None:
            reason = "not an image: Parquet without a column of image bytes"
            return pa.Table.from_pylist([{"member": "", "reason": reason}], MEMBERS)
        labels = iter([] if label_column == FOLDERS else _labels(layout, label_column))
        rows = []
        for group, (first, after) in enumerate(itertools.pairwise(layout.starts)):
            start, end = layout.span(group, column)
            shared = {"group": group, "size": (end - start) // max(after - first, 1)}
            links = _links(layout, group, column)
            for row in range(first, after):
                own = {"member": f"#{row}", "label": next(labels, None), "link": next(links, None)}
                rows.append({**own, **shared, "offset": row})
            alive()
    except (UnusableImage, UnicodeDecodeError) as error:
        fault = error if isinstance(error, UnusableImage) else _damaged(error)
        rows = [{"member": "", "reason": str(fault), "is_meant_as_image": True}]
    return pa.Table.from_pylist(rows, MEMBERS)


def _links(layout: _Layout, group: int, column: str) -> Iterator[str | None]:
    """The path of each row that has no bytes. A group whose statistics count none is not read."""
    if "path" not in getattr(_type_of(layout.schema, column), "names", ()):
        return
    counts = [chunk.statistics for chunk in layout.chunks(group, f"{column}.bytes")]
    if all(count is not None and count.has_null_count and not count.null_count for count in counts):
        return
    for cell in _streamed(layout, group, column):
        yield cell["path"] if cell and not cell["bytes"] else None


def _type_of(schema: pa.Schema, column: str) -> pa.DataType:
    """The type of the first column of that name. `schema.field` fails if there are two."""
    return schema.types[schema.names.index(column)]


def _labels(layout: _Layout, label_column: str | None) -> list[str | None]:
    """Each row's label, or none at all. A row's several labels are joined into one."""
    schema, class_names = layout.schema, _class_names(layout.schema)
    columns = {field.name.lower(): field.name for field in schema if _is_label(field.type)}
    wanted = [label_column] if label_column else [*LABEL_NAMES, *class_names]
    found = [columns[name.lower()] for name in wanted if name.lower() in columns]
    if label_column and not found and f"/{label_column}=".lower() not in layout.file.path.lower():
        raise InputError(
            f'{layout.file}: no column "{label_column}" that can hold labels; it has '
            f"{', '.join(columns.values()) or 'none'}. Pass one of those to --label-column."
        )
    if not found:
        return []
    names = dict(enumerate(class_names.get(found[0], ())))

    def text(value: Any) -> str | None:
        if isinstance(value, list):
            return ", ".join(filter(None, map(text, value))) or None
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if names and isinstance(value, int):
            return names.get(value)  # −1 marks a withheld label
        if isinstance(value, bool):
            return str(value).lower()
        return None if value is None or value != value else str(value)

    groups = layout.whole(range(len(layout.starts) - 1), found[0])
    return [text(value) for cells in groups for value in cells.to_pylist()]


def _is_label(kind: pa.DataType) -> bool:
    kind = getattr(kind, "value_type", kind)  # of a list or a dictionary
    return not (pa.types.is_nested(kind) or _holds_bytes(kind))


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names of each column's numbered classes, from Hugging Face's metadata."""
    found = {}
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        described = json.loads((schema.metadata or {})[b"huggingface"])
        for column, feature in described["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if "names" in feature:
                found[column] = [str(name) for name in feature["names"]]
    return found


def requests(entries: Sequence[Entry]) -> Iterator[Read]:
    """Reads for entries of one file, in rising order. Only their row groups are read."""
    layout = _layout(entries[0].file, entries[0].stamp)
    column = _image_column(layout.schema) or ""
    groups = itertools.groupby(entries, lambda e: bisect.bisect(layout.starts, e.offset or 0) - 1)
    wanted = {group: list(members) for group, members in groups}

    def read(run: list[int], start: int, end: int) -> list[bytes | UnusableImage]:
        return [
            cells if isinstance(cells, UnusableImage) else _content(cells[row].as_py())
            for group, cells in zip(run, layout.cells(run, start, end, column), strict=True)
            for row in ((entry.offset or 0) - layout.starts[group] for entry in wanted[group])
        ]

    for run, start, end in layout.runs(list(wanted), column):
        if end - start <= _STREAMED_BYTES:
            chosen = [entry for group in run for entry in wanted[group]]
            yield Read(chosen, end - start, partial(read, run, start, end))
            continue
        rows = enumerate(_streamed(layout, run[0], column), layout.starts[run[0]])
        for entry in wanted[run[0]]:
            content = _content(next(cell for row, cell in rows if row == entry.offset))
            yield Read([entry], len(content), [content].copy)


def _streamed(layout: _Layout, group: int, column: str) -> Iterator[Any]:
    with layout.file.open() as source:
        options = {"metadata": layout.metadata, "buffer_size": RANGE_BYTES, "pre_buffer": False}
        batches = pq.ParquetFile(source, **options).iter_batches(32, [group], [column], False)
        try:
            for batch in batches:
                yield from batch.column(0).to_pylist()
        except (pa.ArrowException, OSError, LookupError, UnicodeDecodeError) as error:
            if is_storage_error(error):
                raise
            raise _damaged(error) from None


def _content(cell: Any) -> bytes:
    return (cell["bytes"] if isinstance(cell, dict) else cell) or b""
