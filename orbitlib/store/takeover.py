"""Publish a fit's results again under a new run, without computing any."""

from __future__ import annotations

from orbitlib.store.layout import Run
from orbitlib.store.parts import read_part
from orbitlib.store.publishing import Draft
from orbitlib.store.schemas import table_of


def take_over_fit(draft: Draft, run: Run) -> None:
    """Every part is linked but those of `fits`, whose rows name their own run's models."""
    draft.link_all(run, without="fits")
    for part in draft.store.parts("fits", run):
        rows = read_part(part).to_pylist()
        for row in rows:
            row["charts_reused"] = row.get("charts")
            if row["model_path"]:
                row["model_path"] = row["model_path"].replace(run.run_id, draft.run_id)
        draft.write("fits", table_of("fits", rows))
