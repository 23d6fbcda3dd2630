"""What a night says of a fit: whether it failed as a surface, and what moved."""

from __future__ import annotations

from collections.abc import Iterator

from orbitlib.store.layout import Run
from orbitlib.verdict.phrases import few, many, name, sentences
from orbitlib.verdict.run_tables import Row, RunTables
from orbitlib.verdict.verdict import Finding, Level

_POOR = {"no_surface": "The cloud is no surface", "worse_than_pca": "The fit is worse than PCA"}
_SURE = 2
"""A net volume outside any region is news beyond this many times its uncertainty."""


def fit_findings(tables: RunTables, before: Run | None) -> Iterator[Finding]:
    """A fit that has turned poor since the run `before` has regressed."""
    sql = "SELECT label, status FROM fits"
    was_good = [
        fit["label"]
        for fit in (tables.of(before).use("fits").rows(sql) if before else ())
        if fit["status"] == "fitted"
    ]
    fits = tables.use("fits").rows(sql)
    for status, headline in _POOR.items():
        if labels := [fit["label"] for fit in fits if fit["status"] == status]:
            level = Level.REGRESSED if set(labels) & set(was_good) else Level.CHANGED
            detail = (
                f"In {few(list(map(name, labels)))}." if fits[1:] else "Do not measure from it."
            )
            yield Finding("status", level, headline, detail, {"labels": labels})
    if before != tables.run:
        yield from stored_movement(tables)


def stored_movement(tables: RunTables) -> Iterator[Finding]:
    for volumes in tables.use("volumes", "regions").rows("SELECT * EXCLUDE (map) FROM volumes"):
        yield from movement_findings(
            volumes, tables.rows("FROM regions ORDER BY -abs(volume) LIMIT 3")
        )


def movement_findings(volumes: Row, regions: list[Row]) -> Iterator[Finding]:
    """From a row of `volumes`, and the largest of its `regions`."""

    def amount(value: float, power: str = "", sign: str = "") -> str:
        digits = f"{value:{sign},.0f}" if abs(value) >= 100 else f"{value:{sign}.3g}"
        return f"{digits} {volumes['unit']}{power}" if volumes["unit"] else digits

    if shift := volumes["shift"]:
        moves = ", ".join(
            f"{amount(v, '', '+')} in {a}" for a, v in zip("xyz", shift, strict=True) if v
        )
        detail = f"The ground as a whole has shifted by {moves}. The volumes include that shift."
        yield Finding(
            "registration", Level.CHANGED, "The scans look misregistered", detail, {"shift": shift}
        )
    numbers = {
        n: volumes[n] for n in ("fill", "cut", "net", "net_uncertainty", "area", "unit", "regions")
    }
    net = (
        f"The net change is {amount(volumes['net'], '³', '+')} ± "
        f"{amount(volumes['net_uncertainty'], '³')}, over {amount(volumes['area'], '²')}"
    )
    if volumes["regions"]:
        headline = (
            f"{many(volumes['regions'], 'region')} changed: {amount(volumes['fill'], '³')} of fill "
            f"and {amount(volumes['cut'], '³')} of cut"
        )
        places = [
            f"{amount(r['volume'], '³', '+')} at ({r['x']:.8g}, {r['y']:.8g})" for r in regions
        ]
        detail = sentences(net, f"The largest: {few(places, volumes['regions'])}")
        yield Finding("movement", Level.CHANGED, headline, detail, numbers)
    elif shift or abs(volumes["net"]) > _SURE * volumes["net_uncertainty"]:
        headline = "The ground changed, too thinly to say where"
        yield Finding("movement", Level.CHANGED, headline, sentences(net), numbers)
    else:
        yield Finding("movement", Level.OK, "Nothing moved", sentences(net), numbers)
