"""A fit's saved models, and a change between two surfaces as rows.

Models that were fitted by class share a folder, whose `classes.json` gives each file's label.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.store.layout import Run, Store
from orbitlib.store.summaries import run_rows

_INDEX = "classes.json"


@dataclass(frozen=True)
class SavedManifold:
    file: Location
    label: str | None
    orbit: Any
    """The loaded estimator, whose module the store does not import."""


def write_index(folder: Location, labels: dict[str, str | None]) -> None:
    (folder / _INDEX).write(json.dumps(labels, ensure_ascii=False, indent=1).encode())


def list_manifolds(path: Location) -> tuple[dict[Location, str | None], bool]:
    """Each file's label, and whether they are a set by class. Without an index, a file's name is
    its label."""
    if not path.is_folder():
        return {path: None}, False
    if (path / _INDEX).exists():
        try:
            labels = dict(json.loads((path / _INDEX).read()))
        except (ValueError, TypeError):
            raise InputError(f"{path / _INDEX}: damaged. Copy the folder again.") from None
        return {path / name: label for name, label in labels.items()}, True
    files = [path.at(entry.path) for entry in path.entries() if entry.extension == "safetensors"]
    if not files:
        raise InputError(f"{path}: no saved manifold. Give a file, or DIR/models/<job>/<run_id>.")
    if len(files) == 1:
        return {files[0]: None}, False
    return {file: file.name.removesuffix(".safetensors") for file in files}, True


def models_of(store: Store, run: Run) -> list[Location]:
    store.parts("models", run)  # raises if one is damaged
    paths = run_rows(store, "fits", run).to_table(["model_path"])["model_path"].to_pylist()
    return [store.root / path for path in paths if path]


def change_rows(change: Any, since: str) -> dict[str, list[dict[str, Any]]]:
    """The rows of `volumes` and `regions`, from a `SurfaceChange`."""
    row = vars(change) | {
        "since": since,
        "regions": len(change.regions),
        "map": change.map.tolist(),
    }
    return {"volumes": [row], "regions": [vars(region) for region in change.regions]}
