"""The key of a fit's inputs, and how much of the last run a night with that key can take over."""

from __future__ import annotations

import contextlib
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from orbitlib.files.locations import Location
from orbitlib.readers.clouds import CloudFile, CloudPlan
from orbitlib.settings import fingerprint
from orbitlib.store.layout import Run


class Reuse(IntEnum):
    """What still holds of a run. Its value is how many of the key's leading fields are equal."""

    NOTHING = 0
    CHARTS = 1
    """The cloud differs, so an atlas keeps the charts of the cells that do not."""
    MODELS = 2
    """More or less is to be stored of each point."""
    RUN = 3


class FitKey(NamedTuple):
    """All that a fit reads, the weightiest first. Each field is recorded with its run.

    `settings_stamp` is a hash of how the cloud is fitted, and `fingerprint` adds what it holds.
    `points` is that setting.
    """

    settings_stamp: str
    fingerprint: str
    points: str

    def reuse_of(self, run: Run | None) -> Reuse:
        if run is None:
            return Reuse.NOTHING
        theirs = (run.settings_stamp, run.fingerprint, run.settings.get("points"))
        differing = (field for field in range(len(self)) if self[field] != theirs[field])
        return Reuse(next(differing, Reuse.RUN))


class CloudDigests:
    """The hashes of a cloud's files, which `index` keeps by their stamps.

    A file on a disk is hashed when its stamp is new. One in a bucket is known by its stamp alone,
    since no copy can keep an object's date.
    """

    def __init__(self, index: Location, plan: CloudPlan) -> None:
        self._index, self._saved = index, dict[str, str]()
        with contextlib.suppress(ValueError, LookupError, TypeError):
            self._saved = dict(json.loads(index.read_if_present() or b"")["digests"])
        files = list(filter(None, (*plan.files, plan.labels_file)))
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(self._stamp_and_digest, files))
        self._digests = dict(found)
        named = [(file.name, digest) for file, (_, digest) in zip(files, found, strict=True)]
        self.content = fingerprint(named, {piece.file.name: piece.system for piece in plan.pieces})
        """Of the files' names, bytes and reference systems, which a .prj file may give."""

    def _stamp_and_digest(self, file: CloudFile) -> tuple[str, str]:
        stamp = fingerprint(file.location, file.size, file.mtime_ns, file.location.changed_ns())
        if stamp in self._saved or not file.location.is_local:
            return stamp, self._saved.get(stamp, stamp)
        with Path(file.location.path).open("rb") as source:
            return stamp, hashlib.file_digest(source, "sha256").hexdigest()

    def save(self) -> None:
        if self._digests != self._saved:
            self._index.write(json.dumps({"digests": self._digests}).encode())
