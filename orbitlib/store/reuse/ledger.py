"""What is known already about the images of the partitions that have changed.

Two things are looked up, in the last run's parts and in finished shards. A path with an unchanged
stamp gives the content's hash, without reading the file. A hash gives the numbers, whatever the
file is called now. Only `label_probability` depends on the label too, so it is looked up by the
hash and the label's outputs. The tables are DuckDB's, which spill to disk beyond a gigabyte.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import pyarrow as pa

from orbitlib.errors import DamagedFile
from orbitlib.files.locations import Location
from orbitlib.readers.images.entries import ENTRIES, EntryTable
from orbitlib.store.parts import read_part
from orbitlib.store.query import database
from orbitlib.store.reuse.known import DIGITS, EXPONENTS, SHARD_SCHEMA, Known, LabelOutputs
from orbitlib.store.schemas import COMPUTED_WITH, Origin, conform, names_of

_BY_LABEL = ("label_outputs", "label_probability")
_NAMES = pa.schema(map(SHARD_SCHEMA.field, ("path", "stamp", "sha256", "reason", *_BY_LABEL)))
_ROWS = 2**16
_PER_PART = 2**32
"""A row's address is its part's number times this, plus its own number."""

_log = logging.getLogger("orbitlib")


def _group(name: str) -> tuple[str, ...]:
    return (name, *COMPUTED_WITH.get(name, ()))


class Ledger:
    """An image is settled once its exponents and all the `optional` columns are stored somewhere.

    In its tables, a column of such a name holds the address of a row that has the value.
    """

    def __init__(self, optional: Sequence[str], label_outputs: LabelOutputs) -> None:
        self._sql, self._label_outputs = database("1GB"), label_outputs
        self._sources: list[Location] = []
        self._wanted = [EXPONENTS, *optional]
        self.entries = 0
        self._sql.register("no_entries", ENTRIES.empty_table())
        self._sql.register("nothing_seen", self._addresses(SHARD_SCHEMA.empty_table(), 0))
        firsts = ", ".join(f"min({name}) AS {name}" for name in self._wanted)
        self._sql.execute(
            f"""
            SET preserve_insertion_order = false;
            CREATE TABLE entries AS
                SELECT 0 AS partition, 0::BIGINT AS place, *, NULL::BIGINT[] AS label_outputs
                FROM no_entries;
            CREATE TABLE seen AS FROM nothing_seen;
            CREATE VIEW complete AS
                FROM (SELECT sha256, {firsts} FROM seen GROUP BY sha256)
                WHERE COLUMNS(* EXCLUDE sha256) IS NOT NULL;
            CREATE VIEW outcomes AS
                FROM (SELECT path, stamp, min(reason) AS reason, {firsts}
                      FROM (SELECT path, stamp, sha256, reason FROM seen)
                      LEFT JOIN complete USING (sha256) GROUP BY path, stamp)
                WHERE {EXPONENTS} IS NOT NULL OR reason IS NOT NULL;
            CREATE VIEW by_label AS
                SELECT complete.{EXPONENTS}, label_outputs,
                       min(label_probability) AS label_probability
                FROM seen JOIN complete USING (sha256) WHERE label_outputs IS NOT NULL GROUP BY ALL;
            CREATE VIEW states AS
                SELECT *, {EXPONENTS} IS NOT NULL
                          AND (label_outputs IS NULL OR label_probability IS NOT NULL) AS is_whole
                FROM entries LEFT JOIN outcomes USING (path, stamp)
                LEFT JOIN by_label USING ({EXPONENTS}, label_outputs);
            """
        )

    def add(self, partition: int, entries: pa.Table) -> None:
        places = pa.array(np.arange(self.entries, self.entries + len(entries)))
        labels = entries["label"].combine_chunks().dictionary_encode(null_encoding="encode")
        named = map(self._label_outputs, labels.dictionary.to_pylist())
        outputs = pa.array(named, _NAMES.field("label_outputs").type).take(labels.indices)
        placed = entries.add_column(0, "place", places)
        self._sql.register("new", placed.append_column("label_outputs", outputs))
        self._sql.execute("INSERT INTO entries SELECT ?, * FROM new", [partition])
        self.entries += len(entries)

    def read(self, parts: Iterable[Location]) -> int:
        """Take in parts of `lyapunov` or `rejects`, or shards. Returns how many it now has."""
        known = set(self._sources)
        new = [part for part in parts if part not in known]
        with ThreadPoolExecutor(8) as pool:
            for start in range(0, len(new), 16):
                parts = new[start : start + 16]
                tables = pool.map(self._seen, parts, itertools.count(len(self._sources)))
                self._sql.register("new", pa.concat_tables(tables))
                self._sql.execute("INSERT INTO seen FROM new")
                self._sources += parts
        return len(self._sources)

    def _seen(self, part: Location, number: int) -> pa.Table:
        """The whole part is read, so that damage in any column is found before it is relied on."""
        try:
            table = read_part(part)
        except (DamagedFile, FileNotFoundError):
            _log.warning("%s is damaged, so its images are computed again.", part)
            table = SHARD_SCHEMA.empty_table()
        names = ["path" if name == "source" else name for name in table.column_names]
        return self._addresses(table.rename_columns(names), number)

    def _addresses(self, part: pa.Table, number: int) -> pa.Table:
        seen = conform(part.select([n for n in _NAMES.names if n in part.column_names]), _NAMES)
        addresses = number * _PER_PART + np.arange(len(part))
        for name in self._wanted:
            # An entropy that was not resolved is null, but its density is then an empty list.
            lacks = np.ones(len(part), bool)
            for column in set(_group(name)).intersection(part.column_names):
                lacks &= np.asarray(part[column].is_null())
            seen = seen.append_column(name, pa.array(addresses, mask=lacks))
        return seen

    def known(self) -> Known:
        found = {}
        keys = dict.fromkeys(self._wanted, "sha256")
        keys["label_probability"] = "sha256(sha256 || label_outputs::TEXT)"
        for name, key in keys.items():
            sql = f"SELECT DISTINCT left({key}, {DIGITS}) FROM seen WHERE {name} >= 0 ORDER BY 1"
            pieces = [np.array(batch[0].to_pylist(), f"S{DIGITS}") for batch in self._batches(sql)]
            found[name] = np.concatenate([np.array([], f"S{DIGITS}"), *pieces])
        return Known(found, self._label_outputs)

    def unsettled(self) -> EntryTable:
        """The entries that have neither numbers nor a reason for rejection, in order."""
        tables = []
        for table in self._batches(
            f"SELECT COLUMNS({ENTRIES.names}) FROM states "
            "WHERE NOT is_whole AND reason IS NULL ORDER BY place"
        ):
            for name in ("label", "stamp", "file", "storage", "options"):  # an archive's repeat
                column = table[name].dictionary_encode()
                table = table.set_column(table.column_names.index(name), name, column)
            tables.append(table)
        return EntryTable(pa.concat_tables(tables) if tables else ENTRIES.empty_table())

    def without_numbers(self) -> pa.Table:
        """Their `partition`, `path`, `stamp` and `is_image`, and a `reason` if rejected."""
        columns = "partition, path, stamp, is_image, reason"
        sql = f"SELECT {columns} FROM states WHERE NOT is_whole ORDER BY path"
        return self._sql.sql(sql).to_arrow_table()

    def rows(self) -> Iterator[tuple[int, int, pa.Table]]:
        """Each partition's rows in pieces, each with the number of the part that its exponents
        came from."""
        computed, listed = (tuple(names_of("lyapunov", o)) for o in (Origin.COMPUTED, Origin.INPUT))
        read = lru_cache(6)(lambda source, names: read_part(self._sources[source], names))

        def gathered(addresses: pa.ChunkedArray, names: tuple[str, ...]) -> pa.Table:
            sources, rows = np.divmod(addresses.to_numpy(), _PER_PART)
            pieces = (read(s, names).take(rows[sources == s]) for s in np.unique(sources).tolist())
            return pa.concat_tables(pieces).take(np.argsort(np.argsort(sources, kind="stable")))

        for table in self._batches(
            f"""
            SELECT partition, {", ".join([*listed, *_BY_LABEL, *self._wanted])}
            FROM states WHERE is_whole ORDER BY partition, {EXPONENTS}
            """
        ):
            keys = np.column_stack([table["partition"], table[EXPONENTS].to_numpy() // _PER_PART])
            starts = np.flatnonzero(np.diff(keys, axis=0, prepend=-1).any(axis=1))
            for start, end in zip(starts, [*starts[1:], len(keys)], strict=True):
                own, (partition, source) = table[start:end], keys[start].tolist()
                rows = gathered(own[EXPONENTS], computed)
                for name in self._wanted[1:]:
                    added = gathered(own[name], _group(name))
                    for column in added.column_names:
                        rows = rows.append_column(column, added[column])
                for name in (*listed, *_BY_LABEL):
                    rows = rows.append_column(name, own[name])
                yield partition, source, rows

    def _batches(self, sql: str) -> Iterator[pa.Table]:
        for batch in self._sql.sql(sql).to_arrow_reader(_ROWS):
            yield pa.Table.from_batches([batch])

    def close(self) -> None:
        self._sql.close()
