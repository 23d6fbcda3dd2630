"""The stage that measures what moved since the job's last run."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

from orbitlib.elevation.change import compare_grounds
from orbitlib.elevation.ground import Ground
from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.manifold import load_manifold
from orbitlib.store.fits import change_rows, models_of
from orbitlib.store.schemas import table_of
from tasks.cluster.context import Context
from tasks.cluster.workload import Workload
from tasks.fit.worker import ClassModel
from tasks.runs import ActiveRun, stage

_Pair = tuple[list[Location], list[Location]]
_log = logging.getLogger("orbitlib")


@stage
def measure_change(active: ActiveRun, fits: Sequence[ClassModel]) -> None:
    """Write `volumes` and `regions`, if tonight's fit and the last are both blended surfaces."""
    draft, tonight = active.draft, [fit for fit in fits if fit.model]
    if not (last := draft.reusable) or any(f.description["fields"] != "spline" for f in tonight):
        return
    pair = (models_of(draft.store, last), [fit.model for fit in tonight if fit.model])
    work = Workload[_Pair](
        "Comparing", "surfaces", _compare, (last.run_id,), name_of=lambda _: "scans"
    )
    ((_, tables),) = active.run(work, [pair], "cpu").results
    if isinstance(tables, str):
        _log.warning("The change since run %s was not measured. %s", last.run_id, tables)
        return
    for name, rows in tables.items():
        draft.write(name, table_of(name, rows))


def _compare(pairs: Sequence[_Pair], context: Context, since: str) -> list[dict[str, Any] | str]:
    """The rows of each table, or why there are none."""
    try:
        with context.computing():
            before, after = (Ground.of(list(map(load_manifold, each)), "It") for each in pairs[0])
            return [change_rows(compare_grounds(before, after), since)]
    except InputError as error:
        return [str(error)]
