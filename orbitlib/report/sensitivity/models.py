"""One model against another, on the measure and by the test of `orbit compare`."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa

from orbitlib.errors import DamagedFile
from orbitlib.report.findings import Finding
from orbitlib.report.findings.images import rival_finding
from orbitlib.report.tables import Row, RunTables
from orbitlib.store.comparison import MEASURE, pair_images
from orbitlib.store.layout import Run
from orbitlib.store.query import naming_damage

_OF_THE_INPUT = {"images", "limit", "label_column"}


def class_means(tables: RunTables) -> pa.Table:
    return tables.use("lyapunov").table(
        f"""
        SELECT label, count(*) AS count,
               avg({MEASURE}) FILTER (converged AND isfinite({MEASURE})) AS mean
        FROM lyapunov GROUP BY label ORDER BY label
        """
    )


def difference(tables: RunTables, first: Run) -> Row | None:
    """This run less the `first`, over the images that they share, with the changed `settings`."""
    found = pair_images(tables.connection, tables.store, first, tables.run)
    assert found.overall is not None
    (overall,) = found.overall.to_pylist()
    return None if overall["ci_low"] is None else overall | {"settings": list(found.settings)}


def against_rival(tables: RunTables, others: list[Run]) -> Iterator[Finding]:
    """The rival is the first job over the same images, or else the one before."""
    images = tables.run.settings.get("images")
    alike = [run for run in others if run.settings.get("images") == images]
    for rival in alike[:1] or others[-1:]:
        try:
            with naming_damage(tables.store, rival.job):
                found = difference(tables, rival)
        except DamagedFile:  # the rival's own section names it
            return
        if found and set(found["settings"]) - _OF_THE_INPUT:
            yield rival_finding(rival.job, found)
