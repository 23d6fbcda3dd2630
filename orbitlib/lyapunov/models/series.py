"""The checkpoints of a training run: each once, and in the order of their steps."""

from __future__ import annotations

import hashlib
import logging
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.files.patterns import fixed_folder, matching
from orbitlib.lyapunov.models.checkpoints import read_checkpoint, tensors_hash
from orbitlib.lyapunov.models.selection import without_training
from orbitlib.settings import fingerprint

_NUMBER = re.compile(r"([a-z]*)[-_= ]?(\d+)(\.\d+)?(?:([km])(?![a-z]))?")
_EXPONENTIAL = re.compile(r"\d+(\.\d+)?e-\d+")
_STEP_WORDS = (r".*steps?", r".*iter(ation)?s?|it", r".*epochs?|ep")
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class Checkpoint:
    """`name` is the path below the pattern's last fixed folder. `stamp` changes with the file.

    `saved_step` is the one inside the file. `tensors` is a hash that a copy shares, also one that
    was saved anew.
    """

    name: str
    stamp: str
    sha256: str
    tensors: str
    saved_step: int | None
    step: int | None = None


def list_checkpoints(pattern: Location, known: Iterable[Checkpoint] = ()) -> list[Checkpoint]:
    """The complete checkpoints, by step. One that is `known` and unchanged is not read again."""
    stamps, found = {checkpoint.stamp: checkpoint for checkpoint in known}, []
    files = [info for info in matching(pattern) if info.is_file]
    if not files:
        raise InputError(f"{pattern}: no weights file matches. Check the pattern.")
    for info in sorted(files, key=lambda info: info.path):
        name = info.path.removeprefix(fixed_folder(pattern).path).lstrip("/")
        file = pattern.at(info.path)
        stamp = fingerprint(name, info.path, info.size, info.mtime_ns, file.changed_ns())
        try:
            found.append(stamps.get(stamp) or _read(file, name, stamp))
        except (InputError, FileNotFoundError):
            _log.warning("%s is skipped: it is still being written, or is no checkpoint.", name)
    if not found:
        raise InputError(f"{pattern}: none of its {len(files)} files is a whole checkpoint.")
    series = _with_steps(_without_copies(found))
    if series[1:] and (unknown := [each.name for each in series if each.step is None]):
        raise InputError(
            f"{pattern}: nothing says at which step {unknown[0]} was saved. Narrow the pattern, "
            'name the files as epoch_3.pt or step_500.pt, or save an "epoch" or "step" in each.'
        )
    return sorted(series, key=lambda each: (each.step, [*_numbers(each.name).values()], each.name))


def _read(file: Location, name: str, stamp: str) -> Checkpoint:
    content = file.read()
    saved = read_checkpoint(content, name)
    tensors = tensors_hash(without_training(saved.tensors).values())
    return Checkpoint(name, stamp, hashlib.sha256(content).hexdigest(), tensors, saved.step)


def _numbers(name: str) -> dict[tuple[str, int], int]:
    """A name's whole numbers, by the word before each and how often that word came before."""
    found, seen = {}, Counter[str]()
    stem = _EXPONENTIAL.sub("", posixpath.splitext(name)[0].lower())
    for word, digits, fraction, unit in _NUMBER.findall(stem):
        if not fraction and len(digits) <= 12:
            found[word, seen[word]] = int(digits) * {"": 1, "k": 10**3, "m": 10**6}[unit]
            seen[word] += 1
    return found


def _named(keys: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    """Those that are called a step or an epoch, the finest first."""
    return [key for words in _STEP_WORDS for key in sorted(keys) if re.fullmatch(words, key[0])]


def _without_copies(files: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Of equal weights, the name that says most stays. Equal weights at another step stay too."""

    def telling(file: Checkpoint) -> tuple[bool, int]:
        return bool(_named(numbers := _numbers(file.name))), len(numbers)

    def is_copy(file: Checkpoint, other: Checkpoint) -> bool:
        if None not in (file.saved_step, other.saved_step):
            return file.saved_step == other.saved_step
        return telling(file) < telling(other) or _numbers(file.name) == _numbers(other.name)

    kept: list[Checkpoint] = []
    for file in sorted(files, key=telling, reverse=True):
        if originals := [k for k in kept if k.tensors == file.tensors and is_copy(file, k)]:
            _log.info("%s is a copy of %s, and counts once.", file.name, originals[0].name)
        else:
            kept.append(file)
    return kept


def _with_steps(files: Sequence[Checkpoint]) -> list[Checkpoint]:
    """A file's own step comes first, unless the names tell more of the files apart."""
    named = _steps_by_name([file.name for file in files])
    saved = [n if f.saved_step is None else f.saved_step for f, n in zip(files, named, strict=True)]
    steps = named if None not in named and len(set(named)) > len(set(saved)) else saved
    return [replace(file, step=step) for file, step in zip(files, steps, strict=True)]


def _steps_by_name(names: Sequence[str]) -> list[int | None]:
    """The number that is called a step or an epoch, or else the only whole number that differs."""
    numbers = list(map(_numbers, names))
    keys = {key for own in numbers for key in own}
    values = {key: {own[key] for own in numbers if key in own} for key in keys}
    if named := _named(keys):
        chosen = [max(named, key=lambda key: len(values[key]))]
    else:
        chosen = [key for key in keys if len(values[key]) > 1] or list(keys)
    return [own.get(chosen[0]) if len(chosen) == 1 else None for own in numbers]
