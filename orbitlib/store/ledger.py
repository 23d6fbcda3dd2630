"""What is known about images already, from a published run and from finished shards.

Two things are looked up. A path with an unchanged stamp gives the content's hash, without reading
the file. A hash gives the numbers, whatever the file is called now.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from orbitlib.locations import Location
from orbitlib.readers.image_sets import Entry, Reject
from orbitlib.store.layout import Store
from orbitlib.store.parts import list_parts, read_part
from orbitlib.store.schemas import SCHEMAS, conform

SHARD_SCHEMA = SCHEMAS["lyapunov"].append(pa.field("reason", pa.string()))
"""A shard's row has numbers, or a hash whose numbers are elsewhere, or a reason for rejection."""

_PART_BYTES = 48 * 2**20
_INDEX = ("path", "source", "stamp", "sha256", "depth", "reason")


class Ledger:
    def __init__(self, shards: Location) -> None:
        self.shards = shards
        self._hashes: dict[tuple[str, str], str] = {}
        self._reasons: dict[tuple[str, str], str] = {}
        self._numbers: dict[str, tuple[Location, int]] = {}
        self._read: set[Location] = set()

    @classmethod
    def of_job(cls, store: Store, job: str, fingerprints: Sequence[str], recompute: bool) -> Ledger:
        """The job's last run by one of these methods, and the shards finished by the first.

        A recomputation has shards of its own, so it takes nothing over and can still be resumed.
        """
        ledger = cls(store.work(job) / (fingerprints[0] + "-anew" * recompute))
        earlier = [run for run in store.runs(job) if run.fingerprint in fingerprints]
        for table in ("lyapunov", "rejects") if earlier and not recompute else ():
            ledger.read(store.parts(table, earlier[-1]))
        ledger.read(list_parts(ledger.shards))
        return ledger

    def read(self, parts: Iterable[Location]) -> None:
        """Take in parts of `lyapunov` or `rejects`, or shards, that it has not seen."""
        new = [part for part in parts if part not in self._read]
        self._read.update(new)
        with ThreadPoolExecutor(8) as pool:
            for part, table in zip(new, pool.map(lambda p: read_part(p, _INDEX), new), strict=True):
                for number, row in enumerate(table.to_pylist()):
                    key = (row.get("path") or row["source"], row["stamp"])
                    if row.get("reason"):
                        self._reasons[key] = row["reason"]
                        continue
                    self._hashes[key] = row["sha256"]
                    if row["depth"] is not None:
                        self._numbers.setdefault(row["sha256"], (part, number))

    def known_hashes(self) -> np.ndarray:
        """Those with numbers, sorted, in a form that workers share without copying."""
        return np.sort(np.array(list(self._numbers), dtype="S64"))

    def hash_of(self, entry: Entry) -> str | None:
        """The entry's hash, if its numbers are known."""
        digest = self._hashes.get((entry.path, entry.stamp))
        return digest if digest in self._numbers else None

    def reject_of(self, entry: Entry) -> Reject | None:
        reason = self._reasons.get((entry.path, entry.stamp))
        if reason is None:
            return None
        return Reject(entry.path, reason, entry.is_meant_as_image, stamp=entry.stamp)

    def unsettled(self, entries: Iterable[Entry]) -> list[Entry]:
        return [e for e in entries if not self.hash_of(e) and not self.reject_of(e)]

    def rows(self, entries: Sequence[Entry], features: bool) -> Iterator[pa.Table]:
        """The `lyapunov` rows of entries that all have numbers, in tables of a bounded size."""
        wanted: dict[Location, list[tuple[int, Entry]]] = defaultdict(list)
        for entry in entries:
            part, row = self._numbers[self._hashes[entry.path, entry.stamp]]
            wanted[part].append((row, entry))
        own = ("path", "label", "stamp")
        left_out = own if features else (*own, "features")
        names = [name for name in SCHEMAS["lyapunov"].names if name not in left_out]
        held: list[pa.Table] = []
        size = 0
        for part, members in wanted.items():
            table = read_part(part, names).take([row for row, _ in members])
            for name in own:
                column = pa.array([getattr(entry, name) for _, entry in members], pa.string())
                table = table.append_column(name, column)
            held.append(conform(table, SCHEMAS["lyapunov"]))
            size += table.nbytes
            if size >= _PART_BYTES:
                yield pa.concat_tables(held).sort_by("path")
                held, size = [], 0
        if held:
            yield pa.concat_tables(held).sort_by("path")
