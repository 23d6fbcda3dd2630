"""All that `orbit compare` shows of two Lyapunov runs."""

from __future__ import annotations

from dataclasses import dataclass

import pyarrow as pa

from orbitlib.errors import InputError
from orbitlib.findings.comparison import SOLVER_TOLERANCE, PairedImages, pair_images
from orbitlib.findings.regressions import image_findings
from orbitlib.findings.run_tables import RunTables
from orbitlib.findings.settings import Differences, changes_numbers
from orbitlib.findings.verdict import Finding
from orbitlib.store.layout import Run, Store
from orbitlib.store.query import database

_MOVED_SQL = f"""
    SELECT path, label, before, after, after - before AS difference FROM pairs
    WHERE abs(difference) > {SOLVER_TOLERANCE} ORDER BY abs(difference) DESC, path LIMIT 10
"""
_FLIPPED_SQL = """
    SELECT later.path, later.label,
           coalesce(old.name, old.predicted::TEXT) AS before,
           coalesce(later.name, later.predicted::TEXT) AS after,
           old.correct AS correct_before, later.correct AS correct_after
    FROM later JOIN (SELECT DISTINCT ON (image) * FROM earlier ORDER BY path) old USING (image)
    WHERE old.predicted != later.predicted ORDER BY later.path
"""


@dataclass(frozen=True)
class Comparison(PairedImages):
    """Two paired runs, with the `findings` of their tests, the images that `moved` most, the
    predictions that `flipped`, and the settings that differ without changing a number."""

    findings: tuple[Finding, ...]
    moved: pa.Table
    flipped: pa.Table
    other_settings: Differences


def compare_runs(store: Store, first: Run, second: Run) -> Comparison:
    for run in (first, second):
        if run.kind != "lyapunov":
            raise InputError(
                f'Run {run.run_id} of job "{run.job}" is of kind {run.kind}. '
                "Only runs of `orbit lyapunov` can be compared."
            )
    with database() as connection:
        tables = RunTables(connection, store, second)
        images = pair_images(tables, first)
        findings = image_findings(tables, images)
        moved, flipped = tables.table(_MOVED_SQL), tables.table(_FLIPPED_SQL)
    if not (images.paired or findings):
        raise InputError(
            f'Runs {first.run_id} of "{first.job}" and {second.run_id} of "{second.job}" share '
            "no image. Compare two runs over the same images."
        )
    old, new = first.settings, second.settings
    others = {
        name: (old[name], new[name])
        for name in sorted(old.keys() & new.keys() - {"job"})
        if old[name] != new[name] and not changes_numbers(second, name)
    }
    return Comparison(
        **vars(images), findings=findings, moved=moved, flipped=flipped, other_settings=others
    )
