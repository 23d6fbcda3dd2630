"""Whether a mean has shifted: the paired t-test and Welch's test, for many classes at once."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import scipy
from scipy.special import stdtr, stdtrit

from orbitlib.verdict.run_tables import RunTables

FALSE_DISCOVERY_RATE = 0.05


@dataclass(frozen=True)
class Shift:
    """A class's mean `difference` over `count` values, with its 95% interval.

    The interval and the p-values are None if there are too few values for a test.
    """

    label: str | None
    count: int
    difference: float
    ci_low: float | None
    ci_high: float | None
    p_value: float | None
    adjusted_p: float | None
    shifted: bool

    @property
    def tested(self) -> bool:
        return self.p_value is not None

    def is_beyond(self, false_alarms: float) -> bool:
        """Whether chance gives such a shift, in this direction, less often than that."""
        return self.p_value is not None and self.p_value / 2 <= false_alarms


def paired_t_test(tables: RunTables, pairs: str, tolerance: float) -> tuple[Shift, ...]:
    """Each class's shift, from a query for `label`, `before` and `after`."""
    sql = f"""
        SELECT label, count(after - before) AS count, avg(after - before) AS difference,
               stddev_samp(after - before) / sqrt(count) AS error, count - 1 AS freedom,
               {tolerance}::DOUBLE AS tolerance
        FROM ({pairs}) GROUP BY label ORDER BY label
    """
    return _t_tests(tables.table(sql))


def welch_test(
    tables: RunTables, values: str, absolute: float = 0, relative: float = 0
) -> tuple[Shift, ...]:
    """Each class's `later` rows less its others, from a query for `label`, `later` and `x`.

    The tolerance is `absolute`, plus `relative` times the others' mean. The later rows are taken to
    vary at least as much as the others: a few skewed values often lie close together by chance.
    """
    sql = f"""
        WITH moments AS (
            SELECT label, count(x) FILTER (later) AS count, count(x) FILTER (NOT later) AS others,
                   avg(x) FILTER (NOT later) AS base, avg(x) FILTER (later) - base AS difference,
                   var_samp(x) FILTER (later) AS new, var_samp(x) FILTER (NOT later) AS old
            FROM ({values}) GROUP BY label),
        squares AS (SELECT *, if(new < old, old, new) / count AS a, old / others AS b FROM moments)
        SELECT label, count, difference, sqrt(a + b) AS error,
               if(a + b > 0, (a + b) ** 2 / (a * a / (count - 1) + b * b / (others - 1)), 1)
                   AS freedom,
               {absolute} + {relative} * abs(base) AS tolerance
        FROM squares ORDER BY label
    """
    return _t_tests(tables.table(sql))


def _t_tests(classes: pa.Table) -> tuple[Shift, ...]:
    """Student-t tests that each |difference| exceeds its tolerance, adjusted by Benjamini–Hochberg.

    A test against zero would flag a difference of 1e-6 that all images of a class share. A class
    without a standard error is not tested, and does not count among the tests.
    """
    difference, error, freedom, tolerance = (
        classes[name].to_numpy() for name in ("difference", "error", "freedom", "tolerance")
    )
    untested = ~(np.isfinite(error) & (freedom > 0))
    excess = np.abs(difference) - tolerance
    with np.errstate(divide="ignore", invalid="ignore"):
        p_value = np.where(excess > 0, 2 * stdtr(freedom, -excess / error), 1.0)
        half = stdtrit(freedom, 0.975) * error
    adjusted = np.ones(len(p_value))
    adjusted[~untested] = scipy.stats.false_discovery_control(p_value[~untested])
    results = (difference - half, difference + half, p_value, adjusted)
    columns = [
        *classes.select(["label", "count", "difference"]).columns,
        *(pa.array(values, mask=untested) for values in results),
        pa.array(adjusted <= FALSE_DISCOVERY_RATE),
    ]
    return tuple(map(Shift, *(column.to_pylist() for column in columns)))
