"""A CSV or Parquet table of paths and labels. Paths are relative to the manifest's folder."""

from __future__ import annotations

import csv
import errno
import io
import os
import posixpath
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq

from orbitlib.errors import InputError
from orbitlib.locations import Location, is_storage_error
from orbitlib.readers.image_sets.entries import Entry, Listing, Reject, stamp_of
from orbitlib.readers.lines import LongLine, lines_of

_LONGEST_KEY = 1024
_Row = tuple[str | None, str | None]


def find_files(table: Location, paths: Sequence[str | None]) -> list[Entry | str]:
    """For each path in a table, relative to its folder: the file, or the reason to reject it."""

    def look_up(path: str | None) -> Entry | str:
        if not path:
            return "missing: the row has no path"
        if "\0" in path:
            return "unreadable: the path holds a NUL character"
        if not table.is_local and len(path.encode()) > _LONGEST_KEY:
            return f"unreadable: {os.strerror(errno.ENAMETOOLONG)}"
        # A manifest may have been typed, or written on Windows.
        for spelling in dict.fromkeys([path, path.strip().replace("\\", "/")]):
            try:
                file = Location.of(spelling) if "://" in spelling else table.parent / spelling
                file = file.at(posixpath.normpath(file.path))
                if (info := file.info()).is_file:
                    stamp = stamp_of(file, info.size, info.mtime_ns)
                    return Entry(path, None, stamp, file, info.size)
            except ValueError:
                return "unreadable: not a path, nor the URI of a known storage"
            except OSError as error:
                # Anything else may be a passing fault of the storage, which must not make a reject.
                if error.errno not in (errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG):
                    raise
                return f"unreadable: {os.strerror(error.errno)}"
        return "missing: no such file"

    with ThreadPoolExecutor(32) as pool:
        return list((map if table.is_local else pool.map)(look_up, paths))


def list_manifest(manifest: Location, label_column: str | None = None) -> Listing:
    read = _parquet_rows if manifest.suffix == ".parquet" else _text_rows
    given = read(manifest, (label_column or "label").strip().lower())
    rows = [(path, (label or "").strip() or None) for path, label in given]
    found = find_files(manifest, [path for path, _ in rows])
    listing = Listing()
    labels: dict[Location, str | None] = {}
    for row, ((path, label), entry) in enumerate(zip(rows, found, strict=True)):
        if isinstance(entry, str):
            listing.rejects.append(Reject(path or manifest.name, entry, row=row))
            continue
        file = entry.file
        inside = file.path.removeprefix(f"{manifest.parent.path}/")
        name = inside if inside != file.path else (path or "").strip()
        if file not in labels:
            labels[file] = label
            listing.add(entry._replace(path=name, label=label))
        elif labels[file] == label:
            listing.rejects.append(Reject(name, "repeated: listed more than once", False, row))
        else:
            raise InputError(
                f'{manifest}: {name} is labelled both "{labels[file]}" and "{label}". '
                "Keep one row for each image."
            )
    return listing


def _positions(manifest: Location, header: Sequence[str], label: str) -> tuple[int, int | None]:
    names = [name.strip().lower() for name in header]
    others = [name for name in names if name not in ("", "path")]
    if "path" not in names or (label not in names and (others or label != "label")):
        raise InputError(
            f'{manifest}: no column "{label if "path" in names else "path"}"; it has '
            f"{', '.join(header)[:200]}. A manifest has the columns path and label, or path "
            "alone; --label-column names another for the labels."
        )
    if names.count("path") > 1 or names.count(label) > 1:
        raise InputError(f"{manifest}: path or {label} heads two columns. Rename one of them.")
    return names.index("path"), names.index(label) if label in names else None


def _parquet_rows(manifest: Location, label_name: str) -> Iterator[_Row]:
    try:
        with manifest.open() as source:
            file = pq.ParquetFile(source)
            names = file.schema_arrow.names
            wanted = [names[i] for i in _positions(manifest, names, label_name) if i is not None]
            columns = [column.cast(pa.string()).to_pylist() for column in file.read(wanted)]
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if is_storage_error(error):
            raise
        cause = " ".join(str(error).split())
        raise InputError(f"{manifest}: not a readable manifest ({cause}).") from None
    return zip(columns[0], columns[1] if columns[1:] else [None] * len(columns[0]), strict=True)


def _text_rows(manifest: Location, label_name: str) -> Iterator[_Row]:
    try:
        with io.TextIOWrapper(manifest.open(), "utf-8-sig", newline="") as text:
            lines = list(lines_of(text))
    except LongLine as error:
        raise InputError(f"{manifest}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{manifest}: not UTF-8 text. Save it as CSV UTF-8.") from None
    start, delimiter, header = _header(lines)
    if not header:
        raise InputError(f"{manifest}: the file is empty.")
    path, label = _positions(manifest, header, label_name)
    # With ", " between the headings, a quote may follow the blank.
    spaced = any(name.startswith(" ") for name in header[1:])
    padded = any(name.endswith(" ") for name in header)
    reader = csv.reader(
        lines[start + 1 :], delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    try:
        for cells in reader:
            if padded:
                cells = [cell.strip() for cell in cells]
            filled = [cell for cell in cells if cell.strip()]
            is_comment = len(header) > 1 and len(filled) == 1 and cells[0].startswith("# ")
            if not filled or is_comment or cells == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f'more cells than headings; quote text that holds "{delimiter}"')
            cells += [""] * len(header)
            yield cells[path], None if label is None else cells[label]
    except csv.Error as error:
        raise InputError(f"{manifest}, line {start + 1 + reader.line_num}: {error}.") from None


def _header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The line, separator and cells of the heading row, which titles may precede."""
    for number, line in enumerate(lines[:50]):
        splits = {
            d: next(csv.reader([line[:10_000].rstrip("\r\n")], delimiter=d), []) for d in ",;\t|"
        }
        for delimiter, cells in splits.items():
            if any(cell.strip(' "').lower() == "path" for cell in cells):
                return number, delimiter, [cell.replace('"', "") for cell in cells]
    return 0, ",", next(([line.strip()] for line in lines if line.strip()), [])
