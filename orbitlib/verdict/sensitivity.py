"""The findings of one Lyapunov run. Statistics are over finite, converged exponents."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from scipy.special import fdtrc, ndtri

from orbitlib.errors import DamagedFile
from orbitlib.store.layout import Run
from orbitlib.store.query import naming_damage
from orbitlib.verdict.accuracy import Accuracy, find_accuracy
from orbitlib.verdict.comparison import MEASURE, SOLVER_TOLERANCE, pair_images
from orbitlib.verdict.regressions import image_findings
from orbitlib.verdict.run_tables import RunTables
from orbitlib.verdict.standouts import Standouts, find_standouts
from orbitlib.verdict.verdict import Finding

_SAME_MODEL = {"images", "limit", "label_column", "top_k"}
"""Jobs that differ only in these settings have run the same model."""


@dataclass(frozen=True)
class Anova:
    """One-way analysis of variance. `explained` is ε², which many small classes do not inflate."""

    within: float
    overall: float
    explained: float
    p_value: float

    @property
    def significant(self) -> bool:
        return self.p_value < 0.01


@dataclass(frozen=True)
class Correlation:
    """Spearman's ρ over `count` images, with Bonett and Wright's 95% interval."""

    count: int
    rho: float
    ci_low: float
    ci_high: float

    @property
    def sign(self) -> int:
        """Zero if the interval holds zero."""
        return (self.ci_low > 0) - (self.ci_high < 0)


@dataclass(frozen=True)
class Sensitivity:
    """Of a series, `training` holds the last checkpoint against the first; the rest is of the last.

    `boundary` and `margin` correlate the exponent with `boundary_distance` and with `margin`.
    """

    standouts: Standouts
    variance: Anova | None
    accuracy: Accuracy | None
    boundary: Correlation | None
    margin: Correlation | None
    training: tuple[Finding, ...]


def find_sensitivity(tables: RunTables) -> Sensitivity:
    """This leaves the table `images`, with null for any number that is not finite, and its views
    `usable`, of images with an exponent, and `distinct_images`, in which copies count once."""
    training: tuple[Finding, ...] = ()
    if len(series := tables.run.settings.get("checkpoints") or []) > 1:
        first = replace(tables.run, checkpoint=series[0]["name"])
        training = image_findings(tables, pair_images(tables, first))
    tables.use("lyapunov").connection.execute(
        f"""
        CREATE OR REPLACE TEMP MACRO finite(x) AS if(isfinite(x), x, NULL);
        CREATE OR REPLACE TEMP TABLE images AS
        SELECT path, label, sha256, depth, predicted_label, correct,
               finite(confidence) AS confidence, finite(label_probability) AS label_probability,
               finite(perturbation_exponent) AS perturbation, finite({MEASURE}) AS growth,
               finite(margin) AS margin, finite(boundary_distance) AS boundary_distance,
               if(converged, finite(exponent), NULL) AS exponent,
               row_number() OVER (PARTITION BY coalesce(sha256, path), label ORDER BY path) AS copy
        FROM lyapunov;
        CREATE OR REPLACE TEMP VIEW usable AS FROM images WHERE exponent IS NOT NULL;
        CREATE OR REPLACE TEMP VIEW distinct_images AS FROM images WHERE copy = 1;
        """
    )
    depth = tables.row("SELECT max(depth) AS depth FROM usable")["depth"] or 1
    values = "SELECT label, path AS key, exponent AS x FROM distinct_images WHERE x IS NOT NULL"
    return Sensitivity(
        standouts=find_standouts(tables, values, SOLVER_TOLERANCE / depth),
        variance=_anova(tables),
        accuracy=find_accuracy(tables),
        boundary=_spearman(tables, "boundary_distance"),
        margin=_spearman(tables, "margin"),
        training=training,
    )


def compare_models(tables: RunTables, others: list[Run]) -> tuple[Run, tuple[Finding, ...]] | None:
    """A baseline among other jobs' runs, and how this run differs from it, if their methods differ.

    The baseline is the first run over the same images, or else the last run.
    """
    images = tables.run.settings.get("images")
    baseline = next((run for run in others if run.settings.get("images") == images), others[-1])
    try:
        with naming_damage(tables.store, baseline.job):
            images = pair_images(tables, baseline)
            is_other_model = images.paired and images.settings.keys() - _SAME_MODEL
            found = image_findings(tables, images) if is_other_model else ()
    except DamagedFile:  # that is a finding of the baseline's own job
        return None
    return (baseline, found) if found else None


def _anova(tables: RunTables) -> Anova | None:
    count, groups, squares, total = tables.row(
        """
        SELECT coalesce(sum(n), 0)::BIGINT, count(*), sum((n - 1) * variance),
               (SELECT var_samp(exponent) FROM usable)
        FROM (SELECT count(*) AS n, var_samp(exponent) AS variance FROM usable GROUP BY label)
        """
    ).values()
    if not (1 < groups < count and total):
        return None
    within = squares / (count - groups)
    between = max(0.0, total * (count - 1) - squares) / (groups - 1)
    p_value = float(fdtrc(groups - 1, count - groups, between / within)) if within else 0.0
    return Anova(within, total, max(0.0, 1 - within / total), p_value)


def _spearman(tables: RunTables, column: str) -> Correlation | None:
    """The rank correlation of the exponent and a column. Ties share their mean rank."""
    rank = "rank() OVER (ORDER BY {0}) + (count(*) OVER (PARTITION BY {0}) - 1) / 2".format
    count, rho = tables.row(
        f"""
        SELECT count(*), corr(a, b) FROM (
            SELECT {rank("exponent")} AS a, {rank(column)} AS b
            FROM distinct_images WHERE exponent IS NOT NULL AND {column} IS NOT NULL)
        """
    ).values()
    if count < 4 or rho is None or math.isnan(rho):
        return None
    centre = math.atanh(max(-1 + 1e-12, min(1 - 1e-12, rho)))
    # A few images can be in perfect order by chance, where this interval would have no width.
    half = ndtri(0.975) * math.sqrt((1 + rho**2 / 2) / (count - 3)) if count > 5 else math.inf
    return Correlation(count, rho, math.tanh(centre - half), math.tanh(centre + half))
