"""Temporary folders that are removed even after their process was killed: by the next one."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

SHORT_PATH = 24
"""Ray keeps sockets in a scratch folder, and their paths may have about 100 bytes."""

_PREFIX = "orbit"
_LOCK = "owner.lock"


def _parent() -> Path:
    """TMPDIR, unless that path is long and /tmp can be written."""
    is_long = len(tempfile.gettempdir()) >= SHORT_PATH
    return Path("/tmp" if is_long and os.access("/tmp", os.W_OK) else tempfile.gettempdir())


def remove_abandoned_folders() -> None:
    for lock in _parent().glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError), lock.open() as abandoned:
            fcntl.flock(abandoned, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(lock.parent)


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    remove_abandoned_folders()
    with (
        tempfile.TemporaryDirectory("", _PREFIX, _parent(), ignore_cleanup_errors=True) as folder,
        Path(folder, "new.lock").open("w") as held,
    ):
        # It gets its name only once it is locked, or another process could take it for abandoned.
        fcntl.flock(held, fcntl.LOCK_EX)
        Path(held.name).rename(Path(folder, _LOCK))
        yield folder
