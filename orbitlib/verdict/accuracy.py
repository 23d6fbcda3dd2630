"""A classifier's accuracy, overall and by class, and the classes that it is worst at."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri
from scipy.stats import hypergeom

from orbitlib.verdict.run_tables import Row, RunTables
from orbitlib.verdict.standouts import FALSE_ALARMS, Standout

_Z = float(ndtri(0.975))


@dataclass(frozen=True)
class ClassAccuracy:
    """A class's accuracy, its Wilson 95% interval, and its commonest `mistake` with a count."""

    label: str | None
    count: int
    right: int
    mistake: str | None
    mistaken: int | None
    accuracy: float
    ci_low: float
    ci_high: float


@dataclass(frozen=True)
class Accuracy:
    """The least accurate `classes` come first. Those `below` are worse than chance explains."""

    count: int
    right: int
    accuracy: float
    classes: tuple[ClassAccuracy, ...]
    below: tuple[Standout, ...]


def find_accuracy(tables: RunTables) -> Accuracy | None:
    """The accuracy in the tables that `find_sensitivity` leaves; None if nothing was judged."""
    counts = """
        SELECT label, count(*) AS count, count(*) FILTER (correct) AS "right"
        FROM {} WHERE correct IS NOT NULL GROUP BY label ORDER BY "right" / count, label
    """
    rows = tables.rows(
        f"""
        SELECT c.*, mistake, mistaken FROM ({counts.format("images")}) c LEFT JOIN (
            SELECT label, predicted_label AS mistake, count(*) AS mistaken
            FROM images WHERE NOT correct GROUP BY label, mistake
            QUALIFY row_number() OVER (PARTITION BY label ORDER BY mistaken DESC, mistake) = 1) m
        ON c.label IS NOT DISTINCT FROM m.label ORDER BY "right" / count, c.label
        """
    )
    if not rows:
        return None
    classes = tuple(ClassAccuracy(**row, **_wilson(row["right"], row["count"])) for row in rows)
    count, right = sum(each.count for each in classes), sum(each.right for each in classes)
    below = least_accurate(tables.rows(counts.format("distinct_images")))
    return Accuracy(count, right, right / count, classes, below)


def _wilson(right: int, count: int) -> Row:
    centre = (right + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4) / (count + _Z**2)
    low, high = max(0.0, round(centre - half, 12)), min(1.0, centre + half)
    return {"accuracy": right / count, "ci_low": low, "ci_high": high}


def least_accurate(classes: list[Row]) -> tuple[Standout, ...]:
    """The classes that are less accurate than the rest, by Fisher's exact test."""
    if len(classes) < 2:
        return ()
    count, right = (np.array([row[name] for row in classes]) for name in ("count", "right"))
    # Many classes have the same two counts, and SciPy's exact tail is slow.
    pairs, owners = np.unique(np.column_stack([right, count]), axis=0, return_inverse=True)
    chance = hypergeom.cdf(pairs[:, 0], count.sum(), right.sum(), pairs[:, 1])[owners.ravel()]
    rest = (right.sum() - right) / (count.sum() - count)
    return tuple(
        Standout(classes[n]["label"], float(right[n] / count[n]), float(rest[n]))
        for n in np.argsort(right / count, kind="stable")
        if chance[n] <= FALSE_ALARMS / len(classes)
    )
