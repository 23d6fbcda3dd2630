"""How far a fit has come, and keeping that in a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from orbitlib.manifold.archive import nested, pack, unpack, within
from orbitlib.manifold.model import Model
from orbitlib.manifold.settings import Settings
from orbitlib.manifold.stream import Checkpoint

_KIND = "orbit checkpoint"


@dataclass(frozen=True)
class Scored:
    """A model and its mean errors, in the input's units."""

    model: Model
    train: float
    validation: float


@dataclass
class Progress:
    """All that one stage of a fit leaves for the next."""

    stage: int = 0
    steps: int = 0
    stalls: int = 0
    rate: float = 0.0
    models: dict[str, Scored] = field(default_factory=dict)
    history: list[tuple[int, float, float]] = field(default_factory=list)


class Journal:
    """The progress of each dimension tried. A checkpoint from any other fit is ignored."""

    def __init__(self, checkpoint: Checkpoint | None, settings: Settings, identity: str) -> None:
        self._checkpoint, self._identity = checkpoint, identity
        self._entries: dict[str, Progress] = {}
        content = None if checkpoint is None else checkpoint.load()
        try:
            header, arrays = unpack(_KIND, content or b"")
        except ValueError:
            return
        if header["identity"] != identity:
            return
        for dim, entry in header["entries"].items():
            progress = self._entries[dim] = Progress(*entry["counters"])
            progress.history = [tuple(row) for row in entry["history"]]
            for name, errors in entry["models"].items():
                saved = within(f"{dim}.{name}", arrays)
                model = Model.from_arrays(saved, settings.family, settings.modules, settings.device)
                progress.models[name] = Scored(model, *errors)

    def progress(self, dim: int) -> Progress:
        return self._entries.setdefault(str(dim), Progress())

    def save(self) -> None:
        if self._checkpoint is None:
            return
        entries = {}
        arrays: dict[str, np.ndarray] = {}
        for dim, progress in self._entries.items():
            entries[dim] = {
                "counters": (progress.stage, progress.steps, progress.stalls, progress.rate),
                "history": progress.history,
                "models": {name: (s.train, s.validation) for name, s in progress.models.items()},
            }
            for name, scored in progress.models.items():
                arrays |= nested(f"{dim}.{name}", scored.model.arrays())
        self._checkpoint.save(pack(_KIND, {"identity": self._identity, "entries": entries}, arrays))
