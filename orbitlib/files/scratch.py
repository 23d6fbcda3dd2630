"""Temporary folders that are removed even after their process was killed: by the next one."""

from __future__ import annotations

import contextlib
import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "orbit"
_LOCK = "owner.lock"


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    """Its name is short, since Ray keeps sockets there, whose paths may have about 100 bytes."""
    parent = Path(tempfile.gettempdir() if len(tempfile.gettempdir()) < 24 else "/tmp")
    for lock in parent.glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError), lock.open() as abandoned:
            fcntl.flock(abandoned, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)
    with (
        tempfile.TemporaryDirectory("", _PREFIX, parent, ignore_cleanup_errors=True) as folder,
        Path(folder, "new.lock").open("w") as held,
    ):
        # It gets its name only once it is locked, or another process could take it for abandoned.
        fcntl.flock(held, fcntl.LOCK_EX)
        Path(held.name).rename(Path(folder, _LOCK))
        yield folder
