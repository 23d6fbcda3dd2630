"""`orbit compare` of two fits."""

from __future__ import annotations

import logging

from flows import console
from orbitlib.elevation.change import compare_grounds, in_one_system
from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.store.fits import change_rows
from orbitlib.store.layout import Run, Store
from orbitlib.store.query import database
from orbitlib.store.schemas import table_of
from orbitlib.verdict.fits import error_findings, movement_findings
from orbitlib.verdict.run_tables import RunTables
from orbitlib.verdict.verdict import Finding, worst_first
from orbitlib.writers.export import ground_of
from orbitlib.writers.rasters import plan_raster, write_change

_VOLUMES = ["fill", "cut", "net", "net_uncertainty", "area", "unit", "unseen_area"]
_REGIONS_SHOWN = 20
_log = logging.getLogger("orbitlib")


def compare_fits(
    store: Store,
    runs: tuple[Run, Run],
    form: str,
    show: str | None,
    output: str | None,
    resolution: float | None,
) -> tuple[Finding, ...]:
    """Print what moved, and write its raster. Returns the findings, the worst first."""
    if show not in (None, "volumes", "regions"):
        raise InputError(f"--show {show} is for Lyapunov runs. Of fits, show volumes or regions.")
    before, after = in_one_system(*(ground_of(store, run) for run in runs))
    file = Location.of(output) if output else None
    raster = file and plan_raster([before, after], file, resolution)
    rows = change_rows(compare_grounds(before, after), runs[0].run_id)
    if file and raster:
        write_change(file, before, after, raster)
        _log.info("%s: %s.", file, raster)
    elif before.has_layers or after.has_layers:
        _log.warning("A surface has overhangs or several layers. The volumes are of the highest.")
    (volumes,), regions = rows["volumes"], rows["regions"]
    findings = list(movement_findings(volumes, regions))
    if before.crs == after.atlases[0].crs_:
        with database() as connection:
            findings += error_findings(
                RunTables(connection, store, runs[1]), runs[0], bool(regions)
            )
    found = worst_first(findings)
    tables = {
        "volumes": table_of("volumes", [volumes]).select(_VOLUMES),
        "regions": table_of("regions", regions),
    }
    if show or form in ("csv", "parquet"):
        table = tables[show or "volumes"]
        console.print_result([table.schema.empty_table(), table], form)
        for finding in (each for each in found if each.topic == "registration"):
            _log.warning("%s. %s", finding.headline, finding.detail)
    elif form == "json":
        whole = {"level": found[0].level, "first": runs[0].run_id, "second": runs[1].run_id}
        whole |= {name: volumes[name] for name in (*_VOLUMES, "shift", "tilt")}
        print(console.to_json(whole | {"regions": regions, "findings": list(map(vars, found))}))
    else:
        print(f"The surface of {runs[1].run_id}, less that of {runs[0].run_id}:")
        console.print_table(tables["volumes"], fitted=True)
        if regions:
            more = "; --show regions lists all" if len(regions) > _REGIONS_SHOWN else ""
            print(f"\nThe regions that changed{more}:")
            console.print_table(tables["regions"][:_REGIONS_SHOWN])
        console.print_findings(found[0].level.words, found)
    return found
