"""Whether a Lyapunov run is worse than another, beyond chance.

Each test may take its share of `FALSE_ALARMS`. Together they call at most 3.1% of the nights that
differ only by chance a regression.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy
from scipy.special import bdtr

from orbitlib.verdict.comparison import MEASURE, PairedImages
from orbitlib.verdict.phrases import few, labels_of, many, name, names, sentences
from orbitlib.verdict.run_tables import Differences, RunTables
from orbitlib.verdict.shifts import Shift, paired_t_test
from orbitlib.verdict.verdict import Finding, Level, worst_first

FALSE_ALARMS = {
    "accuracy": 0.025,
    "class_accuracy": 0.002,
    "new_accuracy": 0.002,
    "boundary_distance": 0.002,
    "growth": 0.025,
}
"""By topic. `growth` is judged only if none of the others can be."""
SMALLEST_LOSS = -math.log(0.9)
"""A tenth, as a logarithm. Over many images any shift is significant, even that of another seed."""
_RECIPE = ("recipe", "transform", "image_size", "resize", "mean", "std")
_FEWEST_OF_A_CLASS = 3
"""If so many of a class were right and none is now, that is told, even if chance could do it."""

_PREDICTIONS = """
    SELECT label, count(*) AS images, avg(was_right::INT) AS before, avg(is_right::INT) AS after,
           count(*) FILTER (was_right AND NOT is_right) AS lost,
           count(*) FILTER (is_right AND NOT was_right) AS gained
    FROM {} WHERE was_right IS NOT NULL AND is_right IS NOT NULL
    GROUP BY label ORDER BY (gained - lost) / images, label
"""


def image_findings(tables: RunTables, images: PairedImages) -> tuple[Finding, ...]:
    """From the tables that `pair_images` leaves. What was not measured has no finding."""
    judged = [*_accuracy(tables), *_new_accuracy(tables), *_boundary(tables)]
    found = [*judged, *_growth(tables, images, not judged), *_new_growth(images)]
    return worst_first(_with_recipes(found, images.settings) if found else ())


def _with_recipes(found: list[Finding], settings: Differences) -> Iterator[Finding]:
    """Where the images were prepared in two ways, no difference can be put down to the weights."""
    # `recipe` says all that the others do, but early releases did not record it.
    if not (changed := [key for key in _RECIPE if key in settings]):
        yield from found
        return
    key = changed[0]
    headline = "The two runs prepare their images differently"
    detail = f'Their {key} was "{settings[key][0]}", and is "{settings[key][1]}".'
    yield Finding("recipe", Level.CHANGED, headline, detail, {"settings": changed})
    for each in found:
        is_news = each.level is not Level.OK
        yield replace(each, headline=f"{each.headline}, under another recipe") if is_news else each


def _accuracy(tables: RunTables) -> Iterator[Finding]:
    """McNemar's exact test: by chance, an answer that changes is as often gained as lost."""
    for row in tables.rows(_PREDICTIONS.format("pooled")):
        lost, gained = row["lost"], row["gained"]
        p_value = float(bdtr(min(lost, gained), lost + gained, 0.5))
        level, verb = Level.OK, "did not clearly change"
        if p_value <= FALSE_ALARMS["accuracy"]:
            level, verb = (Level.REGRESSED, "fell") if lost > gained else (Level.CHANGED, "rose")
            points = 100 * abs(gained - lost) / row["images"]
            verb += f" by {points:.1f} points, from {row['before']:.1%}"
        elif _could_hide_ten_points(row["images"], min(lost, gained)):
            level = Level.CHANGED if lost > gained else Level.OK
            moved = f"went from {row['before']:.1%} to" if lost != gained else "stayed at"
            verb = f"{moved} {row['after']:.1%}, but a set of {many(row['images'], 'image')} "
            verb += "is too small to show a fall of ten points"
        del row["label"]
        yield Finding(
            "accuracy",
            level,
            f"Accuracy {verb}",
            f"Of {many(row['images'], 'shared image')}, {lost:,} became wrong and {gained:,} "
            f"became right (p = {p_value:.2g}).",
            row | {"p_value": p_value},
        )
    classes = tables.rows(_PREDICTIONS.format("pairs"))
    limit = FALSE_ALARMS["class_accuracy"] / max(len(classes), 1)
    worse = [c for c in classes if bdtr(c["gained"], c["lost"] + c["gained"], 0.5) <= limit]
    level = Level.REGRESSED if worse else Level.CHANGED
    worse = worse or [c for c in classes if not c["after"] and c["lost"] >= _FEWEST_OF_A_CLASS]
    if worse and classes[1:]:
        each = [f"{name(c['label'])} from {c['before']:.0%} to {c['after']:.0%}" for c in worse]
        verb = "fell" if level.is_bad else "fell to zero"
        headline = f"Accuracy {verb} in {len(worse):,} of {many(len(classes), 'class')}"
        numbers = {"labels": [row["label"] for row in worse]}
        yield Finding("class_accuracy", level, headline, sentences(few(each)), numbers)


def _could_hide_ten_points(images: int, exchanged: int) -> bool:
    """Whether a tenth of the images could turn wrong unseen, while so many go each way."""
    return bool(bdtr(exchanged, 2 * exchanged + images // 10, 0.5) > FALSE_ALARMS["accuracy"])


def _new_accuracy(tables: RunTables) -> Iterator[Finding]:
    """Fisher's exact test of the new images against the old."""
    new, new_right, old, old_right = tables.row(
        """
        SELECT count(correct) FILTER (later), count(*) FILTER (later AND correct),
               count(correct) FILTER (NOT later), count(*) FILTER (correct AND NOT later)
        FROM cohorts
        """
    ).values()
    if not (new and old):
        return
    p_value = float(scipy.stats.hypergeom.cdf(new_right, new + old, new_right + old_right, new))
    is_worse = p_value <= FALSE_ALARMS["new_accuracy"]
    before, after = old_right / old, new_right / new
    yield Finding(
        "new_accuracy",
        Level.REGRESSED if is_worse else Level.OK,
        f"Accuracy is {'lower' if is_worse else 'not clearly lower'} on the new images",
        f"It is {after:.1%} on {many(new, 'new image')}, and {before:.1%} on the {old:,} others "
        f"(p = {p_value:.2g}).",
        {"images": new, "before": before, "after": after, "p_value": p_value},
    )


def _boundary(tables: RunTables) -> Iterator[Finding]:
    """A paired t-test of each image's change over its mean, since distances spread over orders of
    magnitude. That is close to the logarithm of their ratio, but finite where one is zero."""
    rows = "FROM pooled WHERE distance_before + distance_after > 0"
    changes = f"""
        SELECT label, 0 AS before,
               2 * (distance_after - distance_before) / (distance_after + distance_before) AS after
        {rows}
    """
    for shift in (each for each in paired_t_test(tables, changes, SMALLEST_LOSS) if each.tested):
        medians = (
            f"SELECT median(distance_before) AS before, median(distance_after) AS after {rows}"
        )
        median = tables.row(medians)
        ends = np.clip([shift.ci_low or 0, shift.difference, shift.ci_high or 0], -2, 1.999)
        low, change, high = (2 * ends / (2 - ends)).tolist()
        level, verb = Level.OK, "did not clearly move by over a tenth"
        if shift.is_beyond(FALSE_ALARMS["boundary_distance"]):
            level = Level.REGRESSED if change < 0 else Level.CHANGED
            verb = f"{'fell' if change < 0 else 'rose'} by {abs(change):.0%}"
        yield Finding(
            "boundary_distance",
            level,
            f"The distance to a decision boundary {verb}",
            f"On {many(shift.count, 'shared image')}, boundary_distance moved by {change:+.0%} "
            f"(95% interval {low:+.0%} to {high:+.0%}), and its median from "
            f"{median['before']:.3g} to {median['after']:.3g}. A wrong prediction counts as zero.",
            {"images": shift.count, **median, "change": change, "p_value": shift.p_value},
        )


def _growth(tables: RunTables, images: PairedImages, is_judged: bool) -> Iterator[Finding]:
    """Training raises growth along with accuracy, so a rise `is_judged` only for want of better."""
    if not ((overall := images.overall) and overall.tested):
        return
    shifted = [each for each in images.classes if each.shifted]
    level = Level.CHANGED if overall.shifted or shifted else Level.OK
    if is_judged and overall.difference > 0:
        (rise,) = paired_t_test(tables, "FROM pooled", SMALLEST_LOSS)
        level = Level.REGRESSED if rise.is_beyond(FALSE_ALARMS["growth"]) else level
    verb = f"shifted in {many(len(shifted), 'class')}" if shifted else "did not clearly change"
    if overall.shifted:
        verb = "rose" if overall.difference > 0 else "fell"
    moved = (
        f"On {many(overall.count, 'shared image')}, {MEASURE} differs by "
        f"{overall.difference:+.3g} (95% interval {overall.ci_low:+.3g} to {overall.ci_high:+.3g})"
    )
    numbers = {
        "images": overall.count,
        "difference": overall.difference,
        "p_value": overall.p_value,
        "labels": labels_of(shifted),
    }
    detail = sentences(moved, _shifted(shifted, images.classes))
    yield Finding("growth", level, f"Relative growth {verb}", detail, numbers)


def _new_growth(images: PairedImages) -> Iterator[Finding]:
    if any(each.tested for each in images.new):
        shifted = [each for each in images.new if each.shifted]
        yield Finding(
            "new_growth",
            Level.CHANGED if shifted else Level.OK,
            f"The new images {'differ' if shifted else 'do not clearly differ'} from the old",
            sentences(f"In {MEASURE}, {_shifted(shifted, images.new)}"),
            {"labels": labels_of(shifted)},
        )


def _shifted(shifted: list[Shift], classes: tuple[Shift, ...]) -> str:
    count = f"{len(shifted):,} of {many(len(classes), 'class')} shifted"
    return (
        f"{count}: {names(sorted(shifted, key=lambda s: -abs(s.difference)))}" if shifted else count
    )
