"""What the verdict says of a fit: how close it is, how its error moved, and what ground moved.

Errors are mean distances, in the input's units.
"""

from __future__ import annotations

from collections.abc import Iterator

from orbitlib.manifold.splits import USABLE, status_of
from orbitlib.store.layout import Run
from orbitlib.store.summaries import run_rows
from orbitlib.verdict.phrases import few, labels_of, many, name, names, sentences
from orbitlib.verdict.run_tables import Row, RunTables
from orbitlib.verdict.shifts import welch_test
from orbitlib.verdict.standouts import find_standouts
from orbitlib.verdict.verdict import Finding, Level

ERROR_TOLERANCE = 0.1
"""The share by which errors must differ to count; fitting again moves them a little in any case."""
RELATIVE_ERROR = "if(radius > 0 AND isfinite(test_error), test_error / radius, NULL)"
_HELD_OUT = "split IN ('test', 'applied') AND isfinite(error)"
_ERRORS = ("relative_error", "train_error", "test_error", "pca_error", "local_pca_error")
_POOR = {"no_surface": "The cloud is no surface", "worse_than_pca": "The fit is worse than PCA"}
_OVERFITTED = 1.5
"""Held-out error over training error, beyond which both are given."""
_SURE = 2
"""A net volume outside any region is news beyond this many times its uncertainty."""


def fit_findings(tables: RunTables, before: Run | None) -> Iterator[Finding]:
    """A fit that has turned poor since the run `before` has regressed."""
    sql = "SELECT * EXCLUDE (history) FROM fits"
    earlier = tables.of(before).use("fits").rows(sql) if before else []
    fits = tables.use("fits").rows(sql)
    yield from _poor_status(fits, earlier)
    if split := [fit for fit in fits if fit["disagreement"]]:
        level = _level(split, [fit for fit in earlier if not fit["disagreement"]])
        remedy = "The fit has both layers there. Keep one scan of each place, and fit again"
        detail = sentences(_in_classes(split, fits), split[0]["disagreement"], remedy)
        numbers = {"labels": [fit["label"] for fit in split]}
        yield Finding("disagreement", level, "The files disagree", detail, numbers)
    if tolerance := tables.run.settings.get("tolerance"):
        yield _tolerance(fits, earlier, tolerance, tables.run.settings.get("charts"))
    for volumes in tables.use("volumes", "regions").rows("SELECT * EXCLUDE (map) FROM volumes"):
        largest = tables.rows("FROM regions ORDER BY -abs(volume) LIMIT 3")
        yield from movement_findings(volumes, largest)


def _level(poor: list[Row], were_good: list[Row]) -> Level:
    has_turned = {fit["label"] for fit in poor} & {fit["label"] for fit in were_good}
    return Level.REGRESSED if has_turned else Level.CHANGED


def _status_today(fit: Row) -> str:
    errors = fit["test_error"], fit["pca_error"]
    tested = fit["test_points"] or (fit["points"] or 0) / 10  # earlier releases stored no count
    return status_of(fit["status"], *errors, fit["radius"], tested)


def _poor_status(fits: list[Row], earlier: list[Row]) -> Iterator[Finding]:
    # A stored fit is held to today's rule, or a stricter rule would pass for a regression.
    were_good = [fit for fit in earlier if _status_today(fit) in USABLE]
    for status, headline in _POOR.items():
        if poor := [fit for fit in fits if fit["status"] == status]:
            labels = [fit["label"] for fit in poor]
            detail = sentences(_in_classes(poor, fits), "Do not measure from it")
            yield Finding("status", _level(poor, were_good), headline, detail, {"labels": labels})


def _tolerance(fits: list[Row], earlier: list[Row], asked: float, most: int | None) -> Finding:
    """`most` is the limit on a fit's charts."""
    tolerance = _length(asked, fits[0]["unit"] if fits else None)
    measured = [fit for fit in fits if fit["p95_error"] is not None]
    if not measured:
        headline = f"There are no held-out points to hold against the tolerance of {tolerance}"
        return Finding("tolerance", Level.CHANGED, headline, numbers={"tolerance": asked})
    worst = max(measured, key=lambda fit: fit["p95_error"])
    missed = [fit for fit in measured if fit["p95_error"] > asked]
    labels = [fit["label"] for fit in missed]
    numbers = {"tolerance": asked, "p95_error": worst["p95_error"], "labels": labels}
    reached = f"95% of held-out points lie within {_length(worst['p95_error'], worst['unit'])}"
    if not missed:
        headline = f"The fit meets its tolerance of {tolerance}"
        return Finding("tolerance", Level.OK, headline, sentences(reached), numbers)
    were_good = [fit for fit in earlier if fit["p95_error"] and fit["p95_error"] <= asked]
    is_capped = most and worst["charts"] >= 0.7 * most
    detail = sentences(
        _in_classes(missed, fits),
        f"With {many(worst['charts'], 'chart')}, {reached}",
        "Allow more --charts" if is_capped else "The rest is probably noise",
    )
    headline = f"The fit misses its tolerance of {tolerance}"
    return Finding("tolerance", _level(missed, were_good), headline, detail, numbers)


def _in_classes(some: list[Row], fits: list[Row]) -> str:
    return f"In {few([name(fit['label']) for fit in some])}" if len(fits) > 1 else ""


def _length(value: float, unit: str | None) -> str:
    digits = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{digits} {unit}" if unit else digits


def describe_fit(tables: RunTables) -> Iterator[Finding]:
    """The run's own results. Errors are means over its fits, weighted by their points."""
    means = ", ".join(
        f"weighted_avg(if(isfinite({column}), {column}, NULL), points) AS {column}"
        for column in _ERRORS
    )
    errors = tables.use("fits", "points").row(
        f"""
        SELECT count(*) AS fits, max(unit) AS unit, {means},
               sum(test_points)::BIGINT AS test_points, count(beats_pca) AS tested,
               count(*) FILTER (beats_pca) AS beats_pca,
               count(*) FILTER (behind_local_pca) AS behind_local_pca,
               min(intrinsic_dimension) AS least_dimension,
               max(intrinsic_dimension) AS greatest_dimension,
               count(*) FILTER (status = 'pca_fallback') AS pca_fallback,
               count(*) FILTER (status = 'too_small') AS too_small
        FROM (SELECT *, {RELATIVE_ERROR} AS relative_error FROM fits)
        """
    )
    if errors["relative_error"] is not None:
        yield _closeness(errors)
        yield from _worst_classes(tables, errors["fits"] > 1, errors["unit"])


def _closeness(errors: Row) -> Finding:
    error, planes, unit = errors["test_error"], errors["local_pca_error"], errors["unit"]
    headline = f"Held-out points lie {_length(error, unit)} from the fit, on average"
    if behind := errors["behind_local_pca"]:
        headline += ", but local PCA is closer"
        headline += f" in {many(behind, 'class')}" if errors["fits"] > 1 else ""
    elif errors["tested"] and not errors["beats_pca"]:
        headline += ", which is no clear gain on PCA"
    is_overfitted = 0 < _OVERFITTED * (errors["train_error"] or 0) < error
    detail = sentences(
        f"That is {100 * errors['relative_error']:.2g}% of the cloud's radius",
        planes and f"Local PCA's error is {_length(planes, unit)}",
        errors["pca_error"] and f"PCA's error is {_length(errors['pca_error'], unit)}",
        errors["tested"] and _against_pca(errors),
        is_overfitted and f"Training points lie closer, at {_length(errors['train_error'], unit)}",
        errors["least_dimension"] and _dimensions(errors),
        errors["pca_fallback"] and f"{many(errors['pca_fallback'], 'fit')} fell back to PCA",
        errors["too_small"] and f"{many(errors['too_small'], 'class')} had too few points",
    )
    return Finding("closeness", Level.OK, headline, detail, errors)


def _against_pca(errors: Row) -> str:
    points, wins = many(errors["test_points"], "test point"), errors["beats_pca"]
    if errors["tested"] > 1:
        return f"On {points}, {wins:,} of {errors['tested']:,} fits beat PCA beyond chance"
    return f"On {points}, the fit {'beats' if wins else 'does not beat'} PCA beyond chance"


def _dimensions(errors: Row) -> str:
    least, greatest = (f"{errors[end]:.1f}" for end in ("least_dimension", "greatest_dimension"))
    span = least if least == greatest else f"{least} to {greatest}, by class"
    return f"The intrinsic dimension is about {span}"


def _worst_classes(tables: RunTables, is_per_class: bool, unit: str | None) -> Iterator[Finding]:
    """By held-out error, over the class's radius if each class has its own fit."""
    label, x = ("fits.label", "error / radius") if is_per_class else ("points.label", "error")
    values = f"""
        SELECT {label} AS label, (source, row) AS key, {x} AS x FROM points JOIN fits USING (fit_id)
        WHERE {_HELD_OUT} AND isfinite(x)
    """
    found = find_standouts(tables, values, relative=ERROR_TOLERANCE)
    headline, detail = "No class clearly fits worse than the rest", ""
    if found.above:
        worst = found.above[0]
        own, rest = (
            f"{mean:.2%} of the radius" if is_per_class else _length(mean, unit)
            for mean in (worst.mean, worst.rest)
        )
        headline = f"It fits worst in {names(found.above)}"
        detail = f"Held-out error is {own} in {name(worst.label)}, and {rest} in the rest."
    if found.tested:
        yield Finding("class_error", Level.OK, headline, detail, found.numbers)


def error_findings(tables: RunTables, before: Run, has_moved: bool) -> Iterator[Finding]:
    """Welch's test of each class's held-out error, against that in the run `before`.

    Ground that `has_moved` is another shape to fit, so there a larger error is no regression.
    """
    tables.connection.register("points_before", run_rows(tables.store, "points", before))
    held_out = f"""
        SELECT label, false AS later, error AS x FROM points_before WHERE {_HELD_OUT}
        UNION ALL SELECT label, true, error FROM points WHERE {_HELD_OUT}
    """
    classes = welch_test(tables.use("points", "fits"), held_out, relative=ERROR_TOLERANCE)
    unit = tables.row("SELECT max(unit) AS unit FROM fits")["unit"]
    shifted = [each for each in classes if each.shifted]
    old = f"SELECT label, avg(error) FROM points_before WHERE {_HELD_OUT} GROUP BY label"
    means = dict(tables.connection.sql(old).fetchall()) if shifted else {}
    for verb, sign in (("rose", 1), ("fell", -1)):
        if own := [each for each in shifted if sign * each.difference > 0]:
            moves = [
                f"from {_length(means[each.label], unit)} "
                f"to {_length(means[each.label] + each.difference, unit)}"
                + (f" in {name(each.label)}" if classes[1:] else "")
                for each in own
            ]
            where = f" in {names(own)}" if classes[1:] else ""
            yield Finding(
                "error",
                Level.REGRESSED if sign > 0 and not has_moved else Level.CHANGED,
                f"Held-out error {verb} by over a tenth{where}",
                sentences(f"Its mean {verb} {few(moves)}", has_moved and "The ground changed too"),
                {"labels": labels_of(own)},
            )
    if not shifted and any(each.tested for each in classes):
        yield Finding("error", Level.OK, "Held-out error did not clearly move by over a tenth")


def movement_findings(volumes: Row, regions: list[Row]) -> Iterator[Finding]:
    """From a row of `volumes`, and the largest of its `regions`."""

    def amount(value: float, power: str = "", sign: str = "") -> str:
        digits = f"{value:{sign},.0f}" if abs(value) >= 100 else f"{value:{sign}.3g}"
        return f"{digits} {volumes['unit']}{power}" if volumes["unit"] else digits

    if reason := volumes.get("unmeasured"):
        yield Finding("movement", Level.CHANGED, "The volumes could not be measured", reason)
        return
    shift, tilt = volumes["shift"], volumes["tilt"]
    if shift or tilt:
        moves = [f"{amount(v, '', '+')} in {'xyz'[n]}" for n, v in enumerate(shift or ()) if v]
        slopes = [f"{slope:+.3%} along {'xy'[n]}" for n, slope in enumerate(tilt or ())]
        detail = sentences(
            shift and f"The ground as a whole has shifted by {', '.join(moves)}",
            tilt and f"Stable ground has tilted by {' and '.join(slopes)}",
            "The net change includes that, and the regions do not",
        )
        headline, moved = "The scans look misregistered", {"shift": shift, "tilt": tilt}
        yield Finding("registration", Level.CHANGED, headline, detail, moved)
    shown = ("fill", "cut", "net", "net_uncertainty", "area", "unseen_area", "unit", "regions")
    numbers = {n: volumes[n] for n in shown}
    net = (
        f"The net change is {amount(volumes['net'], '³', '+')} ± "
        f"{amount(volumes['net_uncertainty'], '³')}, over {amount(volumes['area'], '²')}"
    )
    if unseen := volumes["unseen_area"]:
        net += (
            f". Of that, {amount(unseen, '²')} has no points in one scan or both, and was bridged"
        )
    if volumes["regions"]:
        headline = (
            f"{many(volumes['regions'], 'region')} changed: {amount(volumes['fill'], '³')} of fill "
            f"and {amount(volumes['cut'], '³')} of cut"
        )
        places = [
            f"{amount(r['volume'], '³', '+')} ± {amount(r['volume_uncertainty'], '³')} "
            f"at ({r['x']:.8g}, {r['y']:.8g})"
            for r in regions
        ]
        detail = sentences(net, f"The largest: {few(places, volumes['regions'])}")
        yield Finding("movement", Level.CHANGED, headline, detail, numbers)
    elif shift or tilt:
        yield Finding("movement", Level.OK, "Nothing else moved", sentences(net), numbers)
    elif abs(volumes["net"]) > _SURE * volumes["net_uncertainty"]:
        headline = "The ground changed, too thinly to say where"
        yield Finding("movement", Level.CHANGED, headline, sentences(net), numbers)
    else:
        yield Finding("movement", Level.OK, "Nothing moved", sentences(net), numbers)
