"""What the terminal says of a finished fit, beside its tables."""

from __future__ import annotations

import logging
from statistics import fmean
from typing import Any

from orbitlib.manifold.orbit_atlas import shortfall
from orbitlib.readers.clouds import CloudPlan
from tasks.fit.settings import FitJob

_log = logging.getLogger("orbitlib")


def advise(job: FitJob, plan: CloudPlan, rows: list[dict[str, Any]]) -> None:
    """`rows` are those of `fits`."""
    unit = f" {rows[0]['unit']}" if rows[0]["unit"] else ""
    fits = [row for row in rows if row.get("local_pca_error") is not None]
    if job.is_atlas:
        charts, reused = (sum(fit[name] for fit in fits) for name in ("charts", "charts_reused"))
        _log.info("Charts: %s fitted, %s reused.", f"{charts - reused:,}", f"{reused:,}")
        for fit in fits:
            figures = (job.tolerance, job.charts, fit["charts"], fit["p95_error"])
            if advice := shortfall(fit["status"], *figures, unit):
                advice += _ground_filter(job, plan) if fit["status"] == "no_surface" else ""
                _log.warning("%s", f"{fit['label']}: {advice}" if job.per_class else advice)
    elif fits:
        orbit, planes = (fmean(f[name] for f in fits) for name in ("test_error", "local_pca_error"))
        is_surface = plan.dimension == 3 and job.dim == 2
        _log.info(
            "One orbit's held-out error is %.3g%s, and local PCA's is %.3g%s. For a closer fit, "
            "try an atlas: %s.",
            *(orbit, unit, planes, unit, "leave out --dim" if is_surface else "--charts 128"),
        )


def _ground_filter(job: FitJob, plan: CloudPlan) -> str:
    names = (column.name for column in plan.pieces[0].table.columns)
    name = next((name for name in names if name.lower() == "classification"), None)
    if name is None or name.lower() in (job.where or "").lower():
        return " Classify the ground first, for example with PDAL, and choose it with --where."
    return f' For the ground, add --where "{name} = 2".'
