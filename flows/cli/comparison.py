"""What `orbit compare` prints."""

from __future__ import annotations

import pyarrow as pa

from flows import console
from orbitlib.findings.comparison import MEASURE, Comparison
from orbitlib.store.layout import Run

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
    rows = [
        vars(shift) | {"pairs": shift.count} for shift in (*found.classes, found.overall) if shift
    ]
    tables = {
        "classes": pa.Table.from_pylist(rows[:-1], _SHIFT),
        "overall": pa.Table.from_pylist(rows[-1:], _SHIFT).drop_columns("label"),
        "moved": found.moved,
        "flipped": found.flipped,
    }
    if show or form in ("csv", "parquet"):
        table = tables[show or "classes"]
        console.print_result([table.schema.empty_table(), table], form)
    elif form == "json":
        whole = vars(found) | {name: table.to_pylist() for name, table in tables.items()}
        runs = {"first": first.run_id, "second": second.run_id, "measure": MEASURE}
        print(console.to_json(runs | whole | {"overall": whole["overall"][0]}))
    else:
        console.print_table(tables["classes"])
        _print_in_words(found, first, second)


def _print_in_words(found: Comparison, first: Run, second: Run) -> None:
    print(f"\nDifferences are {MEASURE} in {second.run_id} less that in {first.run_id}.")
    if (overall := found.overall) and overall.tested:
        interval = f"{overall.ci_low:+.4g} to {overall.ci_high:+.4g}"
        print(f"Overall: {overall.difference:+.4g}, 95% interval {interval}.")
    shifted = sum(each.shifted for each in found.classes)
    print(
        f"{shifted:,} of {len(found.classes):,} classes shifted. "
        f"{found.paired:,} images were paired; {found.only_first:,} are only in the first run and "
        f"{found.only_second:,} only in the second."
    )
    print("\nThe images that moved most:")
    console.print_table(found.moved)
    flipped = found.flipped
    more = "; --show flipped lists all" if len(flipped) > _FLIPS_SHOWN else ""
    print(f"\n{len(flipped):,} predictions flipped{more}.")
    if len(flipped):
        console.print_table(flipped[:_FLIPS_SHOWN])
    for title, settings in (
        ("change the numbers", found.settings),
        ("do not change the numbers", found.other_settings),
    ):
        print(f"\nDifferences that {title}:" if settings else f"\nNo differences that {title}.")
        for name, (old, new) in settings.items():
            print(console.printable(f"  Setting {name}: {old} → {new}"))
