"""Named arrays and a JSON header as safetensors, which runs no code when it is read."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

FORMAT_VERSION = 3
"""The newest that is read. An affine orbit needs 3, an atlas of splines 2, and all else is 1."""


def pack(
    kind: str, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray], version: int = 1
) -> bytes:
    # One key, because safetensors writes several in no fixed order.
    described = json.dumps({"kind": kind, "format_version": version, **header})
    contiguous = {name: np.array(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(contiguous, metadata={"orbitlib": described})


def _header(content: bytes) -> dict[str, Any]:
    length = int.from_bytes(content[:8], "little")
    return dict(json.loads(json.loads(content[8 : 8 + length])["__metadata__"]["orbitlib"]))


def kind_of(content: bytes) -> str | None:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        return str(_header(content)["kind"])
    return None


def unpack(kind: str, content: bytes) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays, or a ValueError that gives the cause and the remedy."""
    try:
        arrays, header = safetensors.numpy.load(content), _header(content)
        found, version = header["kind"], header["format_version"]
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError):
        found = version = None
    if found and found != kind:
        raise ValueError(f"it holds an {found}, not an {kind}. load_manifold reads either.")
    if found != kind:
        raise ValueError(f"not a saved {kind}, or a damaged one. Give a file that a fit wrote.")
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"format {version} is newer than {FORMAT_VERSION}. Upgrade orbitlib.")
    return header, arrays


def nested(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {f"{prefix}.{name}": array for name, array in arrays.items()}


def within(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The inverse of `nested`, leaving out other prefixes."""
    start = f"{prefix}."
    return {name[len(start) :]: array for name, array in arrays.items() if name.startswith(start)}
