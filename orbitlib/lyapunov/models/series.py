"""The checkpoints of a training run, from a pattern such as `ckpt/epoch_*.pt`."""

from __future__ import annotations

import hashlib
import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.files.patterns import fixed_folder, matching
from orbitlib.lyapunov.models.checkpoints import read_saved
from orbitlib.settings import fingerprint

_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class Checkpoint:
    """`name` is the path below the pattern's last fixed folder. `stamp` changes with the file."""

    name: str
    stamp: str
    sha256: str
    step: int | None


def list_checkpoints(pattern: Location, known: Iterable[Checkpoint] = ()) -> list[Checkpoint]:
    """Those that are whole, in numeric order. One that is `known` and unchanged is not read."""
    stamps, found = {checkpoint.stamp: checkpoint for checkpoint in known}, []
    files = [info for info in matching(pattern) if info.is_file]
    if not files:
        raise InputError(f"{pattern}: no weights file matches. Check the pattern.")
    for info in files:
        name = info.path.removeprefix(fixed_folder(pattern).path).lstrip("/")
        file = pattern.at(info.path)
        stamp = fingerprint(name, info.path, info.size, info.mtime_ns, file.changed_ns())
        try:
            found.append(stamps.get(stamp) or _read(file, name, stamp))
        except (InputError, FileNotFoundError):
            _log.warning("%s is skipped: it is still being written, or is no checkpoint.", name)
    if not found:
        raise InputError(f"{pattern}: none of its {len(files)} files is a whole checkpoint.")
    return sorted(found, key=lambda c: (c.step is None, c.step, _numbers(c.name), c.name))


def _read(file: Location, name: str, stamp: str) -> Checkpoint:
    content = file.read()
    step = read_saved(content, name).step
    if step is None:
        step = next(reversed(_numbers(name.removesuffix(file.suffix))), None)
    return Checkpoint(name, stamp, hashlib.sha256(content).hexdigest(), step)


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,18}", name)]
