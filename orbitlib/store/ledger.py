"""What is known already about the images of the partitions that have changed.

Two things are looked up, in the last run's parts and in finished shards. A path with an unchanged
stamp gives the content's hash, without reading the file. A hash gives the numbers, whatever the
file is called now. The tables are DuckDB's, which spill to disk beyond a gigabyte.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import pyarrow as pa

from orbitlib.errors import DamagedFile
from orbitlib.locations import Location
from orbitlib.readers.image_sets.tables import ENTRIES, EntryTable
from orbitlib.store.parts import read_part
from orbitlib.store.query import database
from orbitlib.store.schemas import SCHEMAS, conform

SHARD_SCHEMA = SCHEMAS["lyapunov"].append(pa.field("reason", pa.string()))
"""A shard's row has numbers, or a hash whose numbers are elsewhere, or a reason for rejection."""

_SEEN = pa.schema(
    SHARD_SCHEMA.field(name)
    for name in ("path", "stamp", "sha256", "depth", "boundary_distance", "reason")
)
_DIGITS = 24
_ROWS = 2**16
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class Hashes:
    """A set of content hashes, as one sorted array that workers share without copying."""

    prefixes: np.ndarray = field(default_factory=lambda: np.array([], f"S{_DIGITS}"))

    def __contains__(self, digest: str) -> bool:
        prefix = digest[:_DIGITS].encode()
        return prefix in self.prefixes[(at := np.searchsorted(self.prefixes, prefix)) : at + 1]


class Ledger:
    """With `boundary`, an image is settled only once its `boundary_distance` is known too."""

    def __init__(self, boundary: bool = False) -> None:
        self._sql = database("1GB")
        self._sources: list[Location] = []
        self.entries = 0
        self._sql.register("blank", ENTRIES.empty_table())
        self._sql.execute(
            f"""
            SET preserve_insertion_order = false;
            CREATE TABLE entries AS SELECT 0 AS partition, 0::BIGINT AS place, * FROM blank;
            CREATE TABLE seen (path TEXT, stamp TEXT, sha256 TEXT, depth INT, boundary DOUBLE,
                               reason TEXT, source INT, row INT);
            CREATE VIEW numbers AS
                SELECT sha256, min(boundary) AS boundary,
                       min(source::BIGINT * 4294967296 + row) FILTER (depth IS NOT NULL) AS at
                FROM seen GROUP BY sha256 HAVING "at" IS NOT NULL;
            CREATE VIEW complete AS FROM numbers WHERE boundary IS NOT NULL OR {not boundary};
            CREATE VIEW verdicts AS
                SELECT path, stamp, min("at") AS at, min(complete.boundary) AS boundary,
                       min(reason) AS reason
                FROM seen LEFT JOIN complete USING (sha256) GROUP BY path, stamp
                HAVING min("at") IS NOT NULL OR min(reason) IS NOT NULL;
            """
        )

    def add(self, partition: int, entries: pa.Table) -> None:
        places = pa.array(np.arange(self.entries, self.entries + len(entries)))
        self._sql.register("new", entries.add_column(0, "place", places))
        self._sql.execute("INSERT INTO entries SELECT ?, * FROM new", [partition])
        self.entries += len(entries)

    def read(self, parts: Iterable[Location]) -> int:
        """Take in parts of `lyapunov` or `rejects`, or shards. Returns how many it now has."""
        known = set(self._sources)
        new = [part for part in parts if part not in known]
        with ThreadPoolExecutor(8) as pool:
            for start in range(0, len(new), 16):
                tables = []
                for part, table in zip(
                    new[start:], pool.map(_seen, new[start : start + 16]), strict=False
                ):
                    source = pa.repeat(len(self._sources), len(table))
                    rows = pa.array(np.arange(len(table)))
                    tables.append(table.append_column("source", source).append_column("row", rows))
                    self._sources.append(part)
                self._sql.register("new", pa.concat_tables(tables))
                self._sql.execute("INSERT INTO seen FROM new")
        return len(self._sources)

    def hashes(self, complete: bool) -> Hashes:
        """Those with exponents; or those that are `complete`, and need nothing computed."""
        view = "complete" if complete else "numbers"
        found = [Hashes().prefixes]
        for batch in self._batches(f"SELECT left(sha256, {_DIGITS}) FROM {view} ORDER BY 1"):
            found.append(np.array(batch[0].to_pylist(), found[0].dtype))
        return Hashes(np.concatenate(found))

    def unsettled(self) -> EntryTable:
        """The entries that have neither numbers nor a reason for rejection, in order."""
        tables = []
        for table in self._batches(
            "SELECT * EXCLUDE (partition, place) FROM entries "
            "ANTI JOIN verdicts USING (path, stamp) ORDER BY place"
        ):
            for name in ("label", "stamp", "file", "storage", "options"):  # an archive's repeat
                column = table[name].dictionary_encode()
                table = table.set_column(table.column_names.index(name), name, column)
            tables.append(table)
        return EntryTable(pa.concat_tables(tables) if tables else ENTRIES.empty_table())

    def without_numbers(self) -> pa.Table:
        """Their `partition`, `path`, `stamp` and `is_image`, and a `reason` if rejected."""
        return self._sql.sql(
            """
            SELECT partition, path, stamp, is_image, reason
            FROM entries LEFT JOIN verdicts USING (path, stamp) WHERE "at" IS NULL ORDER BY path
            """
        ).to_arrow_table()

    def rows(self, columns: Sequence[str]) -> Iterator[tuple[int, int, pa.Table]]:
        """Each partition's rows in pieces, each with the number of the part that it came from.

        The pieces have the entry's path, label and stamp, `boundary_distance`, and these columns.
        """
        read = lru_cache(2)(lambda source: read_part(self._sources[source], columns))
        for table in self._batches(
            """
            SELECT partition, "at" // 4294967296 AS source, "at" % 4294967296 AS row,
                   path, label, stamp, boundary AS boundary_distance
            FROM entries JOIN verdicts USING (path, stamp) WHERE "at" IS NOT NULL
            ORDER BY partition, "at"
            """
        ):
            keys = np.column_stack([table["partition"], table["source"]])
            starts = np.flatnonzero(np.diff(keys, axis=0, prepend=-1).any(axis=1))
            for start, end in zip(starts, [*starts[1:], len(keys)], strict=True):
                own, (partition, source) = table[start:end], keys[start].tolist()
                rows = read(source).take(own["row"])
                for name in own.column_names[3:]:
                    rows = rows.append_column(name, own[name])
                yield partition, source, rows

    def _batches(self, sql: str) -> Iterator[pa.Table]:
        for batch in self._sql.sql(sql).to_arrow_reader(_ROWS):
            yield pa.Table.from_batches([batch])

    def close(self) -> None:
        self._sql.close()


def _seen(part: Location) -> pa.Table:
    """The whole part is read, so that damage in any column is found before it is relied on."""
    try:
        table = read_part(part)
    except (DamagedFile, FileNotFoundError):
        _log.warning("%s is damaged, so its images are computed again.", part)
        return _SEEN.empty_table()
    table = table.rename_columns({"source": "path"}) if "source" in table.column_names else table
    return conform(table.select([n for n in _SEEN.names if n in table.column_names]), _SEEN)
