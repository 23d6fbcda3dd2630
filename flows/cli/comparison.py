"""What `orbit compare` prints."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa

from flows import console
from orbitlib.store.layout import Run
from orbitlib.verdict.comparison import MEASURE
from orbitlib.verdict.shifts import Shift
from orbitlib.verdict.two_runs import Comparison
from orbitlib.verdict.verdict import Level

_FLIPS_SHOWN = 20
_SHIFT = pa.schema(
    {"label": pa.string(), "pairs": pa.int64()}
    | dict.fromkeys(("difference", "ci_low", "ci_high", "p_value", "adjusted_p"), pa.float64())
    | {"shifted": pa.bool_()}
)


def print_comparison(
    found: Comparison, first: Run, second: Run, form: str, show: str | None
) -> None:
    """A table or JSON gives all of it, unless `show` names one table. CSV and Parquet hold one."""
    tables = {
        "classes": _table(found.classes),
        "overall": _table([found.overall]).drop_columns("label"),
        "new": _table(found.new).rename_columns({"pairs": "images"}),
        "moved": found.moved,
        "flipped": found.flipped,
    }
    level = found.findings[0].level if found.findings else Level.OK
    if show or form in ("csv", "parquet"):
        table = tables[show or "classes"]
        console.print_result([table.schema.empty_table(), table], form)
    elif form == "json":
        whole = vars(found) | {name: table.to_pylist() for name, table in tables.items()}
        whole |= {"overall": next(iter(whole["overall"]), None)}
        whole |= {"findings": [vars(finding) for finding in found.findings]}
        runs = {"level": level, "first": first.run_id, "second": second.run_id, "measure": MEASURE}
        print(console.to_json(runs | whole))
    else:
        if any(each.count for each in found.classes):
            print(f"{MEASURE} in {second.run_id}, less that in {first.run_id}:")
            console.print_table(tables["classes"], fitted=True)
        _print_details(found)
        console.print_findings(level.words, found.findings)


def _table(shifts: Iterable[Shift | None]) -> pa.Table:
    return pa.Table.from_pylist([vars(s) | {"pairs": s.count} for s in shifts if s], _SHIFT)


def _print_details(found: Comparison) -> None:
    print(
        f"\n{found.paired:,} images were paired; {found.only_first:,} are only in the first run "
        f"and {found.only_second:,} only in the second."
    )
    if len(found.moved):
        print("\nThe images that moved most:")
        console.print_table(found.moved, fitted=True)
    flipped = found.flipped
    more = "; --show flipped lists all" if len(flipped) > _FLIPS_SHOWN else ""
    print(f"\n{len(flipped):,} predictions flipped{more}.")
    if len(flipped):
        console.print_table(flipped[:_FLIPS_SHOWN], fitted=True)
    for title, settings in (
        ("change the numbers", found.settings),
        ("do not change the numbers", found.other_settings),
    ):
        print(f"\nDifferences that {title}:" if settings else f"\nNo differences that {title}.")
        for name, (old, new) in settings.items():
            print(console.printable(f"  Setting {name}: {old} → {new}"))
