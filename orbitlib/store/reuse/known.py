"""What the ledger tells a worker of the images that have numbers, and the rows it gets back."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from orbitlib.store.schemas import SCHEMAS

SHARD_SCHEMA = SCHEMAS["lyapunov"].append(pa.field("reason", pa.string()))
"""A shard's row has numbers, or a hash whose numbers are elsewhere, or a reason for rejection."""

EXPONENTS = "depth"
"""A row that has this column has all those that are always computed."""

LabelOutputs = Callable[[str | None], list[int] | None]
"""The model's outputs that a label names, if it names any."""

DIGITS = 24
"""Of a hash, that are kept."""


@dataclass(frozen=True)
class Known:
    """By column, the content hashes that have it: sorted arrays, which workers share.

    Those of `label_probability` are hashed again, together with the label's outputs.
    """

    prefixes: dict[str, np.ndarray]
    label_outputs: LabelOutputs = lambda label: None

    def missing(self, digest: str, label: str | None) -> tuple[str, ...]:
        keys = {name: digest for name in self.prefixes if name != "label_probability"}
        if outputs := self.label_outputs(label):
            keys["label_probability"] = hashlib.sha256(f"{digest}{outputs}".encode()).hexdigest()
        return tuple(name for name, key in keys.items() if not self._has(name, key))

    def _has(self, name: str, key: str) -> bool:
        known, prefix = self.prefixes[name], key[:DIGITS].encode()
        return prefix in known[(at := np.searchsorted(known, prefix)) : at + 1]
