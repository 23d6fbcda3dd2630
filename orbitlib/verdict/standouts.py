"""Which classes differ from the rest by more than chance."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy
from scipy.special import ndtri

from orbitlib.verdict.phrases import labels_of
from orbitlib.verdict.run_tables import Row, RunTables

FALSE_ALARMS = 0.02
"""How often one question may name a class when none differs. A job is asked two at most."""
_TESTED_ROWS = 1_000_000


@dataclass(frozen=True)
class Standout:
    """A class with its `mean`, and the mean of the `rest`."""

    label: str | None
    mean: float
    rest: float


@dataclass(frozen=True)
class Standouts:
    """The classes `above` and `below` the rest, the farthest first."""

    tested: bool
    above: tuple[Standout, ...] = ()
    below: tuple[Standout, ...] = ()

    @property
    def numbers(self) -> Row:
        """As a finding records them."""
        return {"above": labels_of(self.above), "below": labels_of(self.below)}


def find_standouts(
    tables: RunTables, values: str, absolute: float = 0, relative: float = 0
) -> Standouts:
    """The classes whose `x` stands out, in a query for `label`, `x` and a `key` to sample by.

    A class must differ from the rest by more than `absolute` plus `relative` times their mean:
    among a million points any difference is significant, and few matter.
    """
    means = f"""
        SELECT row_number() OVER (ORDER BY label) - 1 AS number, label, count(*) AS count,
               avg(x) AS mean
        FROM ({values}) GROUP BY label
    """
    tables.create("class_means", means)
    classes = tables.rows("FROM class_means ORDER BY number")
    total = sum(row["count"] for row in classes)
    weight = sum(row["count"] * row["mean"] for row in classes)
    if not 1 < len(classes) < total:
        return Standouts(tested=False)
    drawn = tables.table(
        f"""
        SELECT number, x FROM ({values}) v
        JOIN class_means c ON v.label IS NOT DISTINCT FROM c.label WHERE hash(key) % count < $most
        """,
        most=total if total <= _TESTED_ROWS else max(50, _TESTED_ROWS // len(classes)),
    )
    found_sides = sides(drawn["number"].to_numpy(), drawn["x"].to_numpy())
    found = []
    for own, side in zip(classes, found_sides, strict=False):
        rest = (weight - own["count"] * own["mean"]) / (total - own["count"])
        if side * (own["mean"] - rest) > absolute + relative * abs(rest):
            found.append(Standout(own["label"], own["mean"], rest))
    above = sorted((each for each in found if each.mean > each.rest), key=lambda each: -each.mean)
    below = sorted((each for each in found if each.mean < each.rest), key=lambda each: each.mean)
    return Standouts(True, tuple(above), tuple(below))


def sides(classes: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each class 0, 1, …: +1 above the rest, −1 below it, or else 0.

    It is a test of normal scores with Bonferroni's correction. Scores depend on ranks alone, so a
    skewed measure or one wild image raises no alarm. A class must also differ from the median of
    the other classes, as one low class would otherwise make all the rest look high.
    """
    scores = ndtri(scipy.stats.rankdata(values) / (len(values) + 1))
    count, sums, squares = (np.bincount(classes, scores**power) for power in (0, 1, 2))
    found, present, shared = np.zeros(len(count), int), count > 0, scores.var(ddof=1)
    if present.sum() < 2 or shared < 1e-9:
        return found
    count, sums, squares = count[present], sums[present], squares[present]
    means, others = sums / count, len(scores) - count
    # A class that is only more varied has a mean that strays farther than the others' do.
    own = (squares - sums * means) / np.maximum(count - 1, 1)
    rest = (squares.sum() - squares - (sums.sum() - sums) ** 2 / others) / np.maximum(others - 1, 1)
    error = np.sqrt(np.maximum(own, shared) / count + np.maximum(rest, shared) / others)
    limit = -ndtri(FALSE_ALARMS / 2 / (len(count) if len(count) > 2 else 1))
    gaps = means - np.array([(sums.sum() - sums) / others, _medians_of_others(means)])
    found[present] = (gaps > limit * error).all(0).astype(int) - (-gaps > limit * error).all(0)
    return found


def _medians_of_others(values: np.ndarray) -> np.ndarray:
    ordered, places = np.sort(values), values.argsort().argsort()
    middles = ((len(values) - 2) // 2, (len(values) - 1) // 2)
    return np.mean([ordered[middle + (places <= middle)] for middle in middles], axis=0)


def least_accurate(classes: list[Row]) -> tuple[Standout, ...]:
    """The classes that are less accurate than the rest, by Fisher's exact test."""
    if len(classes) < 2:
        return ()
    count, right = (np.array([row[name] for row in classes]) for name in ("count", "right"))
    # Many classes have the same two counts, and SciPy's exact tail is slow.
    pairs, owners = np.unique(np.column_stack([right, count]), axis=0, return_inverse=True)
    chance = scipy.stats.hypergeom.cdf(pairs[:, 0], count.sum(), right.sum(), pairs[:, 1])
    rest = (right.sum() - right) / (count.sum() - count)
    return tuple(
        Standout(classes[n]["label"], float(right[n] / count[n]), float(rest[n]))
        for n in np.argsort(right / count, kind="stable")
        if chance[owners.flat[n]] <= FALSE_ALARMS / len(classes)
    )
