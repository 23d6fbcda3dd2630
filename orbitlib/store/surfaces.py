"""A fit run's saved models, and a change between two surfaces as rows."""

from __future__ import annotations

from typing import Any

from orbitlib.files.locations import Location
from orbitlib.store.layout import Run, Store
from orbitlib.store.summaries import run_rows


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
