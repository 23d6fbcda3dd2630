"""The findings of one fit run. Errors are mean distances, in the input's units."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from orbitlib.verdict.run_tables import RunTables
from orbitlib.verdict.standouts import Standouts, find_standouts

ERROR_TOLERANCE = 0.1
"""The share by which errors must differ to count; fitting again moves them a little in any case."""
CLOSE_FIT = 0.02
FAIR_FIT = 0.1
RELATIVE_ERROR = "if(radius > 0 AND isfinite(test_error), test_error / radius, NULL)"

Verdict = Literal[
    "unjudged",
    "no_surface",
    "misses_tolerance",
    "worse_than_pca",
    "like_pca",
    "loose",
    "fair",
    "close",
]


@dataclass(frozen=True)
class FitQuality:
    """Errors are means over the run's `fits`, weighted by their points; percentiles are the worst
    fit's. `standouts` are by held-out error, over the class's radius if each has its own fit."""

    fits: int
    relative_error: float | None
    train_error: float | None
    test_error: float | None
    pca_error: float | None
    local_pca_error: float | None
    p95_error: float | None
    tolerance: float | None
    unit: str | None
    no_surface: int
    standouts: Standouts

    @property
    def verdict(self) -> Verdict:
        relative, error, pca = self.relative_error, self.test_error, self.pca_error
        if relative is None or error is None:
            return "unjudged"
        if self.no_surface:
            return "no_surface"
        if self.tolerance and (self.p95_error or 0) > self.tolerance:
            return "misses_tolerance"
        if relative <= CLOSE_FIT:
            return "close"
        if pca and error > (1 - ERROR_TOLERANCE) * pca:
            return "worse_than_pca" if error > (1 + ERROR_TOLERANCE) * pca else "like_pca"
        return "loose" if relative > FAIR_FIT else "fair"

    @property
    def local_pca_is_closer(self) -> bool:
        return 0 < (self.local_pca_error or 0) < (1 - ERROR_TOLERANCE) * (self.test_error or 0)

    @property
    def overfits(self) -> bool:
        return 0 < 1.5 * (self.train_error or 0) < (self.test_error or 0)


def find_fit_quality(tables: RunTables) -> FitQuality:
    means = ", ".join(
        f"sum({name} * points) FILTER (isfinite({name}))"
        f" / sum(points) FILTER (isfinite({name})) AS {name}"
        for name in ("relative_error", "train_error", "test_error", "pca_error", "local_pca_error")
    )
    errors = tables.use("fits", "points").row(
        f"""
        SELECT count(*) AS fits, {means}, max(p95_error) FILTER (isfinite(p95_error)) AS p95_error,
               max(unit) AS unit, count(*) FILTER (status = 'no_surface') AS no_surface
        FROM (SELECT *, {RELATIVE_ERROR} AS relative_error FROM fits)
        """
    )
    label, x = ("fits.label", "error / radius") if errors["fits"] > 1 else ("points.label", "error")
    values = f"""
        SELECT {label} AS label, (source, row) AS key, {x} AS x FROM points JOIN fits USING (fit_id)
        WHERE split IN ('test', 'applied') AND isfinite(x)
    """
    standouts = find_standouts(tables, values, relative=ERROR_TOLERANCE)
    return FitQuality(**errors, tolerance=tables.run.settings.get("tolerance"), standouts=standouts)
