"""What `orbit compare` prints."""

from __future__ import annotations

from typing import Any

from flows import console
from orbitlib.store.comparison import MEASURE, Comparison
from orbitlib.store.layout import Run

_FLIPS_SHOWN = 20


def print_comparison(
    found: Comparison, first: Run, second: Run, form: str, show: str | None
) -> None:
    """A table or JSON gives all of it, unless `show` names one table. CSV and Parquet hold one."""
    tables: dict[str, Any] = {
        n: getattr(found, n) for n in ("classes", "overall", "moved", "flipped")
    }
    if show or form in ("csv", "parquet"):
        table = tables[show or "classes"]
        console.print_result([table.schema.empty_table(), table], form)
    elif form == "json":
        whole = vars(found) | {name: table.to_pylist() for name, table in tables.items()}
        runs = {"first": first.run_id, "second": second.run_id, "measure": MEASURE}
        print(console.to_json(runs | whole | {"overall": whole["overall"][0]}))
    else:
        _print_in_words(found, tables, first, second)


def _print_in_words(found: Comparison, tables: dict[str, Any], first: Run, second: Run) -> None:
    console.print_table(found.classes)
    print(f"\nDifferences are {MEASURE} in {second.run_id} less that in {first.run_id}.")
    (overall,) = tables["overall"].to_pylist()
    if overall["ci_low"] is not None:
        print(
            "Overall: {difference:+.4g}, 95% interval {ci_low:+.4g} to {ci_high:+.4g}.".format(
                **overall
            )
        )
    print(
        f"{sum(found.classes['shifted'].to_pylist()):,} of {len(found.classes):,} classes shifted. "
        f"{found.paired:,} images were paired; {found.only_first:,} are only in the first run and "
        f"{found.only_second:,} only in the second."
    )
    print("\nThe images that moved most:")
    console.print_table(tables["moved"])
    flipped = tables["flipped"]
    more = "; --show flipped lists all" * (len(flipped) > _FLIPS_SHOWN)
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
