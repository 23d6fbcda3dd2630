"""The settings to try after a fit. Whether it is good is for the verdict to say."""

from __future__ import annotations

import logging
from typing import Any

from orbitlib.readers.clouds import CloudPlan
from tasks.fit.settings import FitJob

_log = logging.getLogger("orbitlib")


def advise(job: FitJob, plan: CloudPlan, rows: list[dict[str, Any]]) -> None:
    """`rows` are those of `fits`."""
    if job.is_atlas:
        charts = sum(row.get("charts") or 0 for row in rows)
        reused = sum(row.get("charts_reused") or 0 for row in rows)
        _log.info("Charts: %s fitted, %s reused.", f"{charts - reused:,}", f"{reused:,}")
    elif behind := [row for row in rows if row.get("behind_local_pca")]:
        dim = max(row["dim"] for row in behind)
        is_surface = (dim, plan.dimension) == (2, 3)
        flags = "leave out --dim" if is_surface else f"--dim {dim} --charts 128"
        _log.info("Local planes are closer than one orbit, so try an atlas: %s.", flags)
    if any(row["status"] == "no_surface" for row in rows):
        _log.warning("The points fill a volume, as trees do. %s", _ground_filter(job, plan))


def _ground_filter(job: FitJob, plan: CloudPlan) -> str:
    names = (column.name for column in plan.pieces[0].table.columns)
    name = next((name for name in names if name.lower() == "classification"), None)
    if name is None or name.lower() in (job.where or "").lower():
        return "Classify the ground first, for example with PDAL, and choose it with --where."
    return f'For the ground, add --where "{name} = 2".'
