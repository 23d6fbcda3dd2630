"""Tables with a row for each image: CSV, TSV, JSON Lines, Parquet and plain lists."""

from __future__ import annotations

import csv
import io
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from orbitlib.errors import InputError
from orbitlib.files.locations import is_storage_error
from orbitlib.readers.images.entries import LABEL_NAMES, has_image_name, label_text
from orbitlib.readers.images.labels import FOLDERS
from orbitlib.readers.images.labels.folders import stem_of
from orbitlib.readers.lines import LongLine, lines_of

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".parquet")
LIST_SUFFIXES = (".txt", ".lst", ".list")
_PATH_NAMES = (
    *("path", "file_path", "image_path", "img_path", "file_name", "image_file_name"),
    *("image_file", "image_name", "img_name", "fname", "file", "image", "img", "image_id"),
    *("img_id", "id_code", "id", "name"),
)
_LABEL_NAMES = (*LABEL_NAMES, "class_name", "label_name", "class_id", "label_id", "category_id")


def _key(name: str) -> str:
    """`File Name`, `file_name` and `filename` are one name."""
    return re.sub(r"[\s_-]", "", name).casefold()


def _present(wanted: Iterable[str], names: Sequence[str]) -> list[str]:
    keys = list(map(_key, names))
    return [names[keys.index(key)] for key in map(_key, wanted) if key in keys]


@dataclass(frozen=True)
class LabelTable:
    """`file` is what messages call the table. Each of `columns` is text, with None for a gap."""

    file: str
    names: list[str]
    columns: list[list[str | None]]

    @property
    def has_paths(self) -> bool:
        return bool(_present(_PATH_NAMES, self.names))

    @property
    def paths(self) -> list[str | None]:
        if not (found := _present(_PATH_NAMES, self.names)):
            raise InputError(
                f'{self.file}: no column "path"; it has {self.inventory}. Call the column of '
                "images path, file_name, image or image_id."
            )
        return self._column(found[0])

    @property
    def may_hold_classes(self) -> bool:
        """Whether a column's values recur, as captions do not. Unread columns of Parquet may."""
        naming = _present(_PATH_NAMES, self.names)
        named = zip(self.names, self.columns, strict=True)
        others = (column for name, column in named if name.strip() and name not in naming)
        return any(not column or 1 < len(set(column)) < len(column) for column in others)

    @property
    def has_more_than_paths(self) -> bool:
        return sum(bool(name.strip()) for name in self.names) > 1

    @property
    def inventory(self) -> str:
        return " ".join(", ".join(self.names).split())[:200]

    def label_names(self, label_column: str | None) -> list[str]:
        """The columns that could hold the labels. One that is called `label` has no rival."""
        if label_column:
            return _present([label_column], self.names)
        return _present(["label"], self.names) or _present(_LABEL_NAMES, self.names)

    def labels(self, label_column: str | None) -> list[str | None]:
        if len(found := self.label_names(label_column)) != 1:
            cause = (
                f"{' and '.join(found)} could each hold the labels"
                if found
                else f'no column "{label_column or "label"}"; it has {self.inventory}'
            )
            raise InputError(
                f"{self.file}: {cause}. Name one with --label-column, or pass --label-column "
                f"{FOLDERS} to go by the images' folders."
            )
        return [(label or "").strip() or None for label in self._column(found[0])]

    def _column(self, name: str) -> list[str | None]:
        if list(map(_key, self.names)).count(_key(name)) > 1:
            raise InputError(f"{self.file}: {name} heads two columns. Rename one of them.")
        return self.columns[self.names.index(name)]


def read_table(file: str, source: IO[bytes], suffix: str, label_column: str | None) -> LabelTable:
    try:
        if suffix == ".parquet":
            return LabelTable(file, *_parquet(source, label_column))
        lines = list(lines_of(io.TextIOWrapper(source, "utf-8-sig", newline="")))
    except LongLine as error:
        raise InputError(f"{file}: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{file}: not UTF-8 text. Save it as UTF-8.") from None
    except (pa.ArrowException, OSError) as error:
        if is_storage_error(error):
            raise
        raise InputError(
            f"{file}: not a readable table ({' '.join(str(error).split())})."
        ) from None
    if not any(map(str.strip, lines)):
        raise InputError(f"{file}: the file is empty.")
    if suffix == ".jsonl":
        records = list(_records(file, lines))
        names = list(dict.fromkeys(name for record in records for name in record))
        return LabelTable(file, names, [[label_text(r.get(n)) for r in records] for n in names])
    start, delimiter, names = _header(lines, label_column)
    if suffix in LIST_SUFFIXES and not _present(_PATH_NAMES, names):
        return _plain_list(file, lines)
    rows = list(_rows(file, lines, start, delimiter, names))
    return LabelTable(file, names, [[row[n] for row in rows] for n in range(len(names))])


def _plain_list(file: str, lines: list[str]) -> LabelTable:
    """A path and perhaps a label to a line, without headings, as Caffe's `val.txt`."""
    texts = [text for line in lines if (text := line.strip()) and not text.startswith("# ")]
    rows = [row for text in texts if any(row := _path_and_label(text))]
    if rows and _present(_PATH_NAMES, rows[0][:1]):
        del rows[0]
    paths, labels = ([row[n] or None for row in rows] for n in (0, 1))
    if any(labels):
        return LabelTable(file, ["path", "label"], [paths, labels])
    return LabelTable(file, ["path"], [paths])


def _path_and_label(line: str) -> tuple[str, str]:
    """Either may hold blanks, so the path ends at an image's extension; else at the last blank."""
    gaps = list(re.finditer(r"[\s,;|]+|$", line))
    ends = (g for g in gaps if has_image_name(line[max(g.start() - 9, 0) : g.start()].strip('"')))
    gap = next(ends, gaps[-2:][0])
    return line[: gap.start()].strip('"'), line[gap.end() :].strip('",; \t')


def _parquet(source: IO[bytes], label_column: str | None) -> tuple[list[str], list[Any]]:
    """Only the columns that can hold paths or labels are read; the others come back empty."""
    file = pq.ParquetFile(source)
    names = file.schema_arrow.names
    wanted = _present(_PATH_NAMES, names)[:1]
    wanted += _present([label_column] if label_column else _LABEL_NAMES, names)
    table = file.read(list(dict.fromkeys(wanted)))

    def text(column: pa.ChunkedArray) -> list[str | None]:
        if pa.types.is_nested(column.type):
            return list(map(label_text, column.to_pylist()))
        return column.cast(pa.string()).to_pylist()

    found = dict(zip(table.column_names, map(text, table.columns), strict=True))
    return names, [found.get(name, []) for name in names]


def _records(file: str, lines: list[str]) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise InputError(f"{file}, line {number}: not a JSON object. Write one to each line.")
        yield record


def _header(lines: list[str], label_column: str | None) -> tuple[int, str, list[str]]:
    """The line, separator and cells of the heading row, which titles may precede."""
    splits = [
        (number, delimiter, [cell.replace('"', "") for cell in cells])
        for number, line in enumerate(lines[:50])
        for delimiter in ",;\t|"
        for cells in csv.reader([line[:10_000].rstrip("\r\n")], delimiter=delimiter)
        if any(map(str.strip, cells))
    ]
    labels = [label_column] if label_column else _LABEL_NAMES
    headings = [split for split in splits if _present(_PATH_NAMES, split[2])]
    complete = [split for split in headings if _present(labels, split[2])]
    widest = sorted(splits[:4], key=lambda split: -len(split[2]))
    return (complete or headings or widest or [(len(lines), ",", [])])[0]


def _rows(
    file: str, lines: list[str], start: int, delimiter: str, header: list[str]
) -> Iterator[list[str]]:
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
            yield cells + [""] * (len(header) - len(cells))
    except csv.Error as error:
        raise InputError(f"{file}, line {start + 1 + reader.line_num}: {error}.") from None


def named_images(table: LabelTable, images: Iterable[str]) -> list[list[str]]:
    """For each row, the images that it may mean. `images` are relative to the table's folder.

    A row may leave out the extension. If no row is a path from the table's folder, the rows may
    leave out the first folders too, as Kaggle's `train.csv` leaves out `train_images/`.
    """
    rows = [posixpath.normpath((path or "").strip().replace("\\", "/")) for path in table.paths]
    wanted = set(rows)
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for image in images:
        parts = image.split("/")
        for level in range(len(parts)):
            tail = "/".join(parts[level:])
            for spelling in wanted.intersection((tail, posixpath.splitext(tail)[0])):
                found["/".join(parts[:level])][spelling].append(image)
    total = len({row for below in found.values() for row in below})
    bases = [""] if "" in found else [base for base in found if len(found[base]) == total]
    bases = bases or list(found)
    own = stem_of(table.file).lower()
    bases = [base for base in bases if own in re.split(r"[\W_]+", base.lower())] or bases
    merged: dict[str, list[str]] = defaultdict(list)
    for base in bases:
        for row, matches in found[base].items():
            merged[row] += matches
    return [merged.get(row, []) for row in rows]


def one_image_each(table: LabelTable, matches: list[list[str]]) -> list[str | None]:
    for path, images in zip(table.paths, matches, strict=True):
        if images[1:]:
            raise InputError(
                f'{table.file}: "{path}" could be {images[0]} or {images[1]}. Write whole paths, '
                "with their extensions."
            )
    return [images[0] if images else None for images in matches]


def labelled_twice(file: str, image: str, first: str | None, second: str | None) -> InputError:
    return InputError(
        f'{file}: {image} is labelled both "{first}" and "{second}". Keep one row for each image, '
        f"or pass --label-column {FOLDERS} to go by the images' folders."
    )
