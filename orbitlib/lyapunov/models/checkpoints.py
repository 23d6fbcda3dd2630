"""Weights files and series of them, as training scripts save them. None of their code is run."""

from __future__ import annotations

import argparse
import hashlib
import io
import json
import logging
import pathlib
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.files.patterns import fixed_folder, matching
from orbitlib.lyapunov.models.selection import Tensors
from orbitlib.settings import fingerprint

_STEP_KEYS = ("step", "global_step", "steps", "iteration", "iter", "epoch")
_SIZE_KEY = re.compile(r"(img|image|im|input|(val_|eval_)?crop)_?(size|res|resolution)|imgsz")
_LEVELS_KEY = re.compile(r"(?:(?:img|image|norm|pixel|data)_)?(mean|std)")
_log = logging.getLogger("orbitlib")


@dataclass(frozen=True)
class Contents:
    """Every tensor of a file by its dotted path, the file's own step or epoch, and what it
    records of the input: `sizes` by their paths, and `levels` as its mean and std."""

    tensors: Tensors
    step: int | None
    sizes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    levels: dict[str, tuple[float, ...]] = field(default_factory=dict)


class _Inert:
    """Stands in for any object saved beside the weights. It keeps nothing, and runs nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _stand_in(name: str) -> Any:
    """torch's safe reader fills only true lists and dictionaries, so those get true ones."""
    if name.endswith(("multiarray.scalar", "numpy.dtype")):
        return np.dtype if name.endswith("dtype") else np.float64().__reduce__()[0]
    kinds = {r"(dict|cfgnode|counter)$": OrderedDict, r"(list|deque)$": list}
    kind = next((kind for words, kind in kinds.items() if re.search(words, name.lower())), None)
    return type("Inert", (_Inert,), {"__new__": lambda *_: kind()} if kind else {})


def _unpickled(content: bytes) -> Any:
    names = [f"pathlib.{kind.__name__}" for kind in (pathlib.PosixPath, pathlib.WindowsPath)]
    names += ["numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"]
    if content.startswith(b"PK"):  # only torch's newer form can be searched without loading it
        names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content))
    allowed: list[Any] = [(_stand_in(name), name) for name in names if name != "argparse.Namespace"]
    allowed += [argparse.Namespace, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdgFDSUOMm"}]
    with torch.serialization.safe_globals(allowed):
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


def read_checkpoint(content: bytes, name: str) -> Contents:
    """The contents of a safetensors file or a `torch.save` file."""
    try:
        if content[8:9] == b"{":
            tensors = safetensors.torch.load(content)
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            beside = header.get("__metadata__") or {}
        else:
            beside = _unpickled(content)
            tensors = _flattened(beside)
    except Exception:  # a damaged pickle can raise anything
        tensors = {}
    if not tensors:
        raise InputError(
            f"{name} is damaged, or holds Python objects, which are not safe to load. "
            "Save the model's state_dict() with torch.save or safetensors."
        )
    steps = (_as_integer(beside.get(key)) for key in _STEP_KEYS if isinstance(beside, Mapping))
    saved = Contents(tensors, next((step for step in steps if step is not None), None))
    for path, key, values in _settings(beside):
        if _SIZE_KEY.fullmatch(key) and all(8 <= value <= 2048 for value in values[-2:]):
            saved.sizes[path] = tuple(map(int, values[-2:]))
        elif (match := _LEVELS_KEY.fullmatch(key)) and len(values) == 3 and max(values) <= 1:
            saved.levels[match[1]] = values
    return saved


def _settings(saved: Any, prefix: str = "") -> Iterator[tuple[str, str, tuple[float, ...]]]:
    """The path, key and value of each setting that is one to three numbers."""
    saved = vars(saved) if isinstance(saved, argparse.Namespace) else saved
    for key, value in saved.items() if isinstance(saved, Mapping) and prefix.count(".") < 5 else ():
        values = value if isinstance(value, list | tuple) else [value]
        values = [_as_integer(v) if isinstance(v, str) else v for v in values[:4]]
        if 0 < len(values) < 4 and all(isinstance(v, Real) for v in values):
            yield f"{prefix}{key}", str(key).lower(), tuple(map(float, values))
        else:
            yield from _settings(value, f"{prefix}{key}.")


def _flattened(saved: Any, prefix: str = "") -> Tensors:
    if isinstance(saved, Tensor):
        return {prefix.removesuffix("."): saved}
    items = saved.items() if isinstance(saved, Mapping) else ()
    if isinstance(saved, list | tuple):
        items = enumerate(saved)  # type: ignore[assignment]
    return {k: t for key, inner in items for k, t in _flattened(inner, f"{prefix}{key}.").items()}


def _as_integer(value: Any) -> int | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,18}", value):
        return int(value)
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return int(value) if is_number and abs(value) < 2**63 else None


@dataclass(frozen=True)
class Checkpoint:
    """`name` is the path below the pattern's last fixed folder. `stamp` changes with the file."""

    name: str
    stamp: str
    sha256: str
    step: int | None


def list_checkpoints(pattern: Location, known: Iterable[Checkpoint] = ()) -> list[Checkpoint]:
    """The complete checkpoints, by step. One that is `known` and unchanged is not read again."""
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
    step = read_checkpoint(content, name).step
    if step is None:
        step = next(reversed(_numbers(name.removesuffix(file.suffix))), None)
    return Checkpoint(name, stamp, hashlib.sha256(content).hexdigest(), step)


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,18}", name)]
