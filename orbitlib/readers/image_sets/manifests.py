"""A CSV or Parquet table of paths and labels. Paths are relative to the manifest's folder."""

from __future__ import annotations

import csv
import io
import posixpath
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.readers.image_sets.entries import Entry, Listing, Reject, stamp_of

_Row = tuple[str | None, str | None]


def list_manifest(manifest: Location) -> Listing:
    rows = list(_parquet_rows(manifest) if manifest.suffix == ".parquet" else _text_rows(manifest))

    def look_up(path: str | None) -> tuple[Location, pa.fs.FileInfo] | None:
        if not path:
            return None
        # A manifest may have been typed, or written on Windows.
        for spelling in dict.fromkeys([path, path.strip().replace("\\", "/")]):
            if "://" in spelling:
                file = Location.of(spelling)
            else:
                file = manifest.at(posixpath.normpath((manifest.parent / spelling).path))
            if (info := file.info()).is_file:
                return file, info
        return None

    with ThreadPoolExecutor(1 if manifest.is_local else 32) as pool:
        found = list(pool.map(look_up, (path for path, _ in rows)))
    listing = Listing()
    labels: dict[Location, str | None] = {}
    for row, ((path, label), match) in enumerate(zip(rows, found, strict=True)):
        if match is None:
            reason = "missing: no such file" if path else "missing: the row has no path"
            listing.rejects.append(Reject(path or manifest.name, reason, row=row))
            continue
        file, info = match
        inside = file.path.removeprefix(f"{manifest.parent.path}/")
        name = inside if inside != file.path else (path or "").strip()
        if file not in labels:
            labels[file] = label
            stamp = stamp_of(file, info.size, info.mtime_ns)
            listing.add(Entry(name, label, stamp, file, info.size))
        elif labels[file] == label:
            listing.rejects.append(Reject(name, "repeated: listed more than once", False, row))
        else:
            raise InputError(
                f'{manifest}: {name} is labelled both "{labels[file]}" and "{label}". '
                "Keep one row for each image."
            )
    return listing


def _positions(manifest: Location, header: Sequence[str]) -> tuple[int, int | None]:
    names = [name.strip().lower() for name in header]
    others = [name for name in names if name not in ("", "path")]
    if "path" not in names or ("label" not in names and others):
        missing = "label" if "path" in names else "path"
        raise InputError(
            f'{manifest}: no column "{missing}"; it has {", ".join(header)[:200]}. '
            "A manifest has the columns path and label, or path alone."
        )
    if names.count("path") > 1 or names.count("label") > 1:
        raise InputError(f"{manifest}: path or label heads two columns. Rename one of them.")
    return names.index("path"), names.index("label") if "label" in names else None


def _parquet_rows(manifest: Location) -> Iterator[_Row]:
    try:
        with manifest.open() as source:
            file = pq.ParquetFile(source)
            names = file.schema_arrow.names
            wanted = [names[i] for i in _positions(manifest, names) if i is not None]
            columns = [column.cast(pa.string()).to_pylist() for column in file.read(wanted)]
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{manifest}: not a readable manifest ({error}).") from None
    return zip(columns[0], columns[1] if columns[1:] else [None] * len(columns[0]), strict=True)


def _text_rows(manifest: Location) -> Iterator[_Row]:
    try:
        text = manifest.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{manifest}: not UTF-8 text. Save it as CSV UTF-8.") from None
    lines = list(io.StringIO(text, newline=""))
    start, delimiter, header = _header(lines)
    if not header:
        raise InputError(f"{manifest}: the file is empty.")
    path, label = _positions(manifest, header)
    # With ", " between the headings, the blank belongs to the separator and not to the label.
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
            yield cells[path], None if label is None else cells[label] or None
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
