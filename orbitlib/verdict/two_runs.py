"""All that `orbit compare` shows of two Lyapunov runs."""

from __future__ import annotations

from dataclasses import dataclass

import pyarrow as pa

from orbitlib.errors import InputError
from orbitlib.store.layout import Run, Store
from orbitlib.store.query import database
from orbitlib.verdict.comparison import IMAGE, SOLVER_TOLERANCE, PairedImages, pair_images
from orbitlib.verdict.regressions import image_findings
from orbitlib.verdict.run_tables import Differences, RunTables, changes_numbers
from orbitlib.verdict.verdict import Finding

_NAMES_SQL = f"""
    SELECT {IMAGE} AS image, label, min(path) AS path, min(predicted) AS predicted,
           min(predicted_label) AS name, min(correct) AS correct
    FROM lyapunov GROUP BY image, label
"""
_MOVED_SQL = f"""
    SELECT path, label, before, after, after - before AS difference
    FROM new_names JOIN distinct_pairs USING (image)
    WHERE abs(difference) > {SOLVER_TOLERANCE} ORDER BY abs(difference) DESC, path LIMIT 10
"""
_FLIPPED_SQL = """
    SELECT new.path, new.label,
           coalesce(old.name, old.predicted::TEXT) AS before,
           coalesce(new.name, new.predicted::TEXT) AS after,
           old.correct AS correct_before, new.correct AS correct_after
    FROM new_names new
    JOIN (SELECT DISTINCT ON (image) * FROM old_names ORDER BY path) old USING (image)
    WHERE old.predicted != new.predicted ORDER BY new.path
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
                "Compare two runs of `orbit lyapunov`, or two of `orbit fit`."
            )
    with database() as connection:
        tables = RunTables(connection, store, second)
        images = pair_images(tables, first)
        findings = image_findings(tables, images)
        for name, run in (("old_names", first), ("new_names", second)):
            tables.of(run).use("lyapunov").create(name, _NAMES_SQL)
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
