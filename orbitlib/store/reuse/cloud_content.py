"""Whether a cloud's files hold what a fit's last run read, whatever their stamps say.

A file on a disk is hashed when its stamp is new. One in a bucket is known by its stamp alone, since
no copy can keep an object's date.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from orbitlib.readers.clouds import CloudPlan
from orbitlib.readers.clouds.plan import stamp_of
from orbitlib.readers.clouds.sources import CloudFile
from orbitlib.settings import fingerprint
from orbitlib.store.layout import Run, Store


class Content(NamedTuple):
    """A hash of the files' names and bytes, and how many `tiles` they are."""

    digest: str
    tiles: int


class CloudContent:
    """The content `tonight`, and that of the `last` run if it is known."""

    def __init__(self, store: Store, job: str, plan: CloudPlan, last: Run | None) -> None:
        self._file = store.root / "_index" / job / "clouds.json"
        self._saved: dict[str, Any] = {"digests": {}, "runs": {}}
        with contextlib.suppress(ValueError):
            self._saved |= json.loads(self._file.read_if_present() or b"{}")
        files = list(filter(None, (*plan.files, plan.labels_file)))
        with ThreadPoolExecutor(8) as pool:
            found = list(pool.map(self._stamp_and_digest, files))
        self._digests = dict(found)
        named = [(file.name, digest) for file, (_, digest) in zip(files, found, strict=True)]
        self.tonight = Content(fingerprint(named), len(plan.files))
        self._runs: dict[str, Content] = {}
        if last and last.run_id in self._saved["runs"]:
            self._runs[last.run_id] = Content(*self._saved["runs"][last.run_id])
        elif last and last.fingerprint in (
            # A run may have been fingerprinted by its files' sizes and dates, and no content.
            fingerprint(known_by, last.settings_stamp)
            for known_by in (self.tonight.digest, stamp_of(plan))
        ):
            self._runs[last.run_id] = self.tonight
        self.last = self._runs.get(last.run_id) if last else None

    def _stamp_and_digest(self, file: CloudFile) -> tuple[str, str]:
        stamp = fingerprint(file.location, file.size, file.mtime_ns, file.location.changed_ns())
        if stamp in self._saved["digests"] or not file.location.is_local:
            return stamp, self._saved["digests"].get(stamp, stamp)
        with Path(file.location.path).open("rb") as source:
            return stamp, hashlib.file_digest(source, "sha256").hexdigest()

    def save(self, run_id: str | None = None) -> None:
        """With the id of the run that is about to read tonight's content, if one is."""
        runs = self._runs | ({run_id: self.tonight} if run_id else {})
        note = {"digests": self._digests, "runs": {name: [*each] for name, each in runs.items()}}
        if note != self._saved:
            self._file.write(json.dumps(note).encode())
            self._saved = note
