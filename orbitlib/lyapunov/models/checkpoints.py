"""Weights files, as training scripts save them. None of their code is run."""

from __future__ import annotations

import argparse
import hashlib
import io
import json
import pathlib
import re
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.lyapunov.models.selection import Tensors

_STEP_KEYS = ("step", "global_step", "steps", "iteration", "iter", "epoch")


@dataclass(frozen=True)
class Contents:
    """A file's tensors and plain settings by their dotted paths, and its own step or epoch.

    `versions` is what torch notes of each module's layout, by the module's path.
    """

    tensors: Tensors
    step: int | None
    settings: dict[str, Any]
    versions: dict[str, Any]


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
    versions: dict[str, Any] = {}
    try:
        if content[8:9] == b"{":
            tensors = safetensors.torch.load(content)
            header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
            beside = header.get("__metadata__") or {}
        else:
            beside = _unpickled(content)
            tensors = _flattened(beside, versions)
    except Exception:  # a damaged pickle can raise anything
        tensors = {}
    if not tensors:
        raise InputError(
            f"{name} is damaged, or holds Python objects, which are not safe to load. "
            "Save the model's state_dict() with torch.save or safetensors."
        )
    steps = (_as_integer(beside.get(key)) for key in _STEP_KEYS if isinstance(beside, Mapping))
    step = next((step for step in steps if step is not None), None)
    return Contents(tensors, step, dict(_settings(beside)), versions)


def tensors_hash(tensors: Iterable[Tensor]) -> str:
    """Of their values, in any order."""
    plain = (each.dequantize() if each.is_quantized else each.to_dense() for each in tensors)
    dense = (tensor.detach().contiguous().reshape(-1) for tensor in plain)
    each = (hashlib.sha256(tensor.view(torch.uint8).numpy().data).digest() for tensor in dense)
    return hashlib.sha256(b"".join(sorted(each))).hexdigest()


def _settings(saved: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    saved = vars(saved) if isinstance(saved, argparse.Namespace) else saved
    for key, value in saved.items() if isinstance(saved, Mapping) and prefix.count(".") < 5 else ():
        if isinstance(value, list | tuple) and 0 < len(value) < 5:
            if None not in (values := tuple(map(_plain, value))):
                yield f"{prefix}{key}", values
        elif (plain := _plain(value)) is not None:
            yield f"{prefix}{key}", plain
        else:
            yield from _settings(value, f"{prefix}{key}.")


def _plain(value: Any) -> str | float | None:
    """Safetensors keeps numbers as text."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str) and re.fullmatch(r"\d{1,18}(\.\d+)?", value):
        return float(value) if "." in value else int(value)
    return value if isinstance(value, str | int | float) else None


def _flattened(saved: Any, versions: dict[str, Any], prefix: str = "") -> Tensors:
    if isinstance(saved, Tensor):
        return {prefix.removesuffix("."): saved}
    for path, noted in getattr(saved, "_metadata", {}).items():
        versions[f"{prefix}{path}." if path else prefix] = dict(noted)
    items = saved.items() if isinstance(saved, Mapping) else ()
    if isinstance(saved, list | tuple):
        items = enumerate(saved)  # type: ignore[assignment]
    inner = (_flattened(value, versions, f"{prefix}{key}.") for key, value in items)
    return {name: tensor for tensors in inner for name, tensor in tensors.items()}


def _as_integer(value: Any) -> int | None:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, str) and re.fullmatch(r"-?\d{1,18}", value):
        return int(value)
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    return int(value) if is_number and abs(value) < 2**63 else None
