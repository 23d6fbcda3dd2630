"""One method's share of a Lyapunov run: take over unchanged parts, and write the others."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from orbitlib.errors import OrbitError
from orbitlib.files.locations import Location
from orbitlib.readers.images.entries import Reject
from orbitlib.settings import fingerprint
from orbitlib.store.layout import Part, Run, Store
from orbitlib.store.parts import list_parts
from orbitlib.store.publishing import Draft
from orbitlib.store.query import dataset, select
from orbitlib.store.reuse.image_index import Partition
from orbitlib.store.reuse.ledger import LabelOutputs, Ledger
from orbitlib.store.schemas import SCHEMAS, Origin, conform, names_of, table_of

_PART_BYTES = 48 * 2**20
_TABLES = ("lyapunov", "rejects")


class PartKey(NamedTuple):
    """Hashes of all that decides the rows of a partition's parts, which are named after them.

    `numbers` is the start of the fingerprint, `images` the partition's digest, and `columns` stands
    for all that is added to the numbers.
    """

    numbers: str
    images: str
    columns: str

    def part_name(self, number: int) -> str:
        return f"part-{self.numbers}-{self.images}-{self.columns}-{number}"

    @classmethod
    def of(cls, file: Location) -> PartKey | None:
        """None for a part that belongs to no partition."""
        found = re.fullmatch(r"part-(\w+)-(\w+)-(\w+)-\d+\.parquet", file.name)
        return cls(*found.groups()) if found else None


@dataclass(frozen=True)
class RowSpec:
    """What decides a row besides its image. Rows of this `fingerprint` have the right numbers.

    `optional` are the optional columns that are wanted. `annotate` adds those that need no
    network, and `annotation` is a hash of how it does.
    """

    fingerprint: str
    optional: Sequence[str]
    checkpoint: str | None = None
    step: int | None = None
    annotate: Callable[[pa.Table], pa.Table] = lambda rows: rows
    annotation: str = ""
    label_outputs: LabelOutputs = lambda label: None

    def columns(self, is_final: bool = True) -> str:
        """A hash of all that is added to the numbers."""
        return fingerprint(self.optional, self.checkpoint, self.step, self.annotation, is_final)

    def key(self, partition: Partition, is_final: bool = True) -> PartKey:
        """A partition that has an image to try again is not final, so no run takes it as it is."""
        return PartKey(self.fingerprint[:12], partition.digest, self.columns(is_final)[:8])


def reject_rows(rejects: Iterable[Reject], checkpoint: str | None = None) -> pa.Table:
    names = ("source", "reason", "is_image", "row", "stamp", "checkpoint")
    rows = sorted(rejects, key=lambda reject: reject.source)
    return table_of("rejects", [dict(zip(names, (*r, checkpoint), strict=True)) for r in rows])


class ImageRows:
    """`unchanged` are the earlier parts that serve as they are. The `ledger` has the rest."""

    def __init__(
        self,
        store: Store,
        job: str,
        earlier: Sequence[Run],
        partitions: Sequence[Partition],
        spec: RowSpec,
        recompute: bool,
    ) -> None:
        # A recomputation has shards of its own, so it takes nothing over and can still be resumed.
        folder = f"{spec.fingerprint}-recomputed" if recompute else spec.fingerprint
        self.shards = store.work(job) / folder
        self.ledger, self._spec = Ledger(spec.optional, spec.label_outputs), spec
        stored, damaged = _stored(store, () if recompute else earlier, spec.fingerprint)
        self.unchanged: list[tuple[Location, Part]] = []
        self._changed: list[Partition] = []
        self._rejects: dict[int, list[Reject]] = defaultdict(list)
        for partition in partitions:
            if (key := spec.key(partition)) in stored and key not in damaged:
                self.unchanged += stored.pop(key)
                continue
            for entries, rejects in partition.read():
                self.ledger.add(len(self._changed), entries)
                self._rejects[len(self._changed)] += rejects
            self._changed.append(partition)
        others = [file for parts in stored.values() for file, _ in parts]
        self._earlier_parts = self.ledger.read(
            [*others, *list_parts(self.shards)] if self._changed else []
        )

    @property
    def unchanged_rows(self) -> int:
        return sum(part.rows or 0 for _, part in self.unchanged if part.table == "lyapunov")

    def write(self, draft: Draft, to_retry: Sequence[Reject]) -> tuple[int, int]:
        """Give the run its parts, and return its rows and how many were reused.

        `to_retry` are the rejects that no shard holds, and that the next run will try again.
        """
        ledger, spec = self.ledger, self._spec
        for file, part in self.unchanged:
            draft.link(file, part)
        ledger.read(list_parts(self.shards) if self._changed else [])
        reasons, retried = {reject.source: reject.reason for reject in to_retry}, set()
        for row in ledger.without_numbers().to_pylist():
            if not (reason := row["reason"] or reasons.get(row["path"])):
                raise OrbitError(
                    f"The finished shard of {row['path']} is not in the store. Run again."
                )
            stamp = row["stamp"] if row["reason"] else None
            self._rejects[row["partition"]].append(
                Reject(row["path"], reason, row["is_image"], None, stamp)
            )
            retried |= set() if stamp else {row["partition"]}
        keys = [spec.key(p, is_final=n not in retried) for n, p in enumerate(self._changed)]
        for number, rejects in self._rejects.items():
            if rejects:
                draft.write(
                    "rejects", reject_rows(rejects, spec.checkpoint), keys[number].part_name(0)
                )

        total = reused = self.unchanged_rows
        for number, own in itertools.groupby(ledger.rows(), lambda piece: piece[0]):
            names = map(keys[number].part_name, itertools.count())
            held: list[pa.Table] = []
            size = 0
            for _, source, rows in own:
                total += len(rows)
                reused += len(rows) if source < self._earlier_parts else 0
                held.append(conform(rows, SCHEMAS["lyapunov"]))
                if (size := size + rows.nbytes) >= _PART_BYTES:
                    draft.write("lyapunov", self._finished(held), next(names))
                    held, size = [], 0
            if held:
                draft.write("lyapunov", self._finished(held), next(names))
        ledger.close()
        return total, reused

    def _finished(self, pieces: list[pa.Table]) -> pa.Table:
        spec, rows = self._spec, pa.concat_tables(pieces).sort_by("path")
        rows = rows.drop_columns(names_of("lyapunov", Origin.RUN))
        for name, value in (("checkpoint", spec.checkpoint), ("step", spec.step)):
            rows = rows.append_column(name, pa.repeat(value, len(rows)))
        return spec.annotate(rows)


def _stored(
    store: Store, earlier: Sequence[Run], wanted: str
) -> tuple[dict[PartKey, list[tuple[Location, Part]]], set[PartKey]]:
    """The sound parts of the last run with the `wanted` fingerprint, and of the runs that had
    images which it is missing; and the keys of the damaged parts."""
    sound: dict[PartKey, list[tuple[Location, Part]]] = defaultdict(list)
    damaged: set[PartKey] = set()
    fuller = {each.run_id for run in earlier[-1:] for each in run.missing}
    for run in reversed(earlier):
        series = [checkpoint["fingerprint"] for checkpoint in run.settings.get("checkpoints") or ()]
        of_later_runs = {*sound, *damaged}
        if wanted not in (run.fingerprint, *series) or (of_later_runs and run.run_id not in fuller):
            continue
        recorded = {(part.table, part.name): part for part in run.manifest or ()}
        for table in _TABLES:
            for file, fault in store.check(table, run):
                key = PartKey.of(file)
                if not key or not wanted.startswith(key.numbers) or key in of_later_runs:
                    continue
                if fault:
                    damaged.add(key)
                else:
                    sound[key].append((file, recorded[table, file.name]))
    return sound, damaged


def vanished_images(draft: Draft, last: Run, partitions: Sequence[Partition]) -> int:
    """How many of the last run's images are gone, by path and by content."""
    digests = {partition.digest for partition in partitions}
    sound = [file for file, fault in draft.store.check("lyapunov", last) if not fault]
    changed = [file for file in sound if not (key := PartKey.of(file)) or key.images not in digests]
    if not changed:
        return 0
    tables = {table: dataset(table, draft.parts(table)) for table in _TABLES}
    sql = """
        SELECT count(DISTINCT path) FROM before
        ANTI JOIN lyapunov USING (path)
        ANTI JOIN rejects ON source = path AND reason NOT LIKE 'missing%'
        WHERE sha256 NOT IN (SELECT sha256 FROM lyapunov)
        """
    return select(sql, tables | {"before": dataset("lyapunov", changed)}, "1GB")[0][0].as_py()
