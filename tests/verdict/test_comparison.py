import json

import numpy as np
import pytest
from scipy import stats

from orbitlib.errors import InputError
from orbitlib.store.publishing import open_run
from orbitlib.store.schemas import table_of
from orbitlib.verdict.comparison import SOLVER_TOLERANCE
from orbitlib.verdict.two_runs import compare_runs

RNG = np.random.default_rng(0)
LABELS = np.repeat([f"class {index:02}" for index in range(40)], 6)
GROWTH = RNG.normal(4.5, 0.3, len(LABELS))
NOISE = RNG.normal(0, 0.03, len(LABELS))


def publish(store, growth, labels=LABELS, kind="lyapunov", settings=None, **columns):
    count = len(growth)
    columns = {
        "path": [f"{index}.png" for index in range(count)],
        "sha256": [str(index) for index in range(count)],
        "label": labels,
        "relative_log_growth": growth,
        "converged": [True] * count,
    } | columns
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    with open_run(store, "job", kind) as draft:
        draft.write("lyapunov", table_of("lyapunov", rows[::-1]))
        return draft.publish(settings=json.dumps(settings or {}))


def shifted(comparison):
    return [each.label for each in comparison.classes if each.shifted]


def test_a_planted_shift_is_flagged_in_its_class_alone(store):
    # The shift is smaller than the spread between images, so only pairing finds it.
    after = GROWTH + NOISE + 0.2 * (LABELS == "class 07")
    comparison = compare_runs(store, publish(store, GROWTH), publish(store, after))
    assert shifted(comparison) == ["class 07"]
    assert (comparison.paired, comparison.only_first, comparison.only_second) == (240, 0, 0)


@pytest.mark.parametrize("difference", [0.0, 1e-5, 4.9e-3, NOISE / 100 + 2e-3])
def test_differences_within_the_solver_tolerance_are_no_shift(store, difference):
    comparison = compare_runs(store, publish(store, GROWTH), publish(store, GROWTH + difference))
    assert shifted(comparison) == []
    assert {each.p_value for each in comparison.classes} == {1.0}


def test_a_shift_without_any_spread_is_flagged(store):
    first, second = (publish(store, [value] * 3, ["a"] * 3) for value in (1.0, 0.5))
    (row,) = compare_runs(store, first, second).classes
    assert (row.shifted, row.ci_low, row.ci_high) == (True, -0.5, -0.5)


def test_statistics_agree_with_scipy(store):
    after = GROWTH + NOISE + np.repeat(np.linspace(-0.1, 0.1, 40), 6)
    classes = compare_runs(store, publish(store, GROWTH), publish(store, after)).classes
    differences = (after - GROWTH).reshape(40, 6)
    interval = stats.ttest_rel(after.reshape(40, 6), GROWTH.reshape(40, 6), 1).confidence_interval()
    up, down = (
        stats.ttest_1samp(sign * differences, SOLVER_TOLERANCE, 1, alternative="greater").pvalue
        for sign in (1, -1)
    )
    p_values = np.minimum(1, 2 * np.minimum(up, down))
    adjusted = stats.false_discovery_control(p_values)
    for name, expected in {
        "difference": differences.mean(1),
        "ci_low": interval.low,
        "ci_high": interval.high,
        "p_value": p_values,
        "adjusted_p": adjusted,
    }.items():
        np.testing.assert_allclose(
            [getattr(c, name) for c in classes], expected, rtol=1e-8, err_msg=name
        )
    assert [each.shifted for each in classes] == list(adjusted <= 0.05)
    assert 5 < len(np.flatnonzero(adjusted <= 0.05)) < len(np.flatnonzero(p_values <= 0.05))


def test_images_pair_by_content_and_copies_count_once(store):
    first = publish(store, [1.0, 2.0, 3.0, 3.0], ["a"] * 4, sha256=["p", "q", "r", "r"])
    second = publish(store, [3.5, 3.5, 2.5, 9.0, 9.0], ["b"] * 5, sha256=["r", "r", "q", "s", "t"])
    comparison = compare_runs(store, first, second)
    assert (comparison.paired, comparison.only_first, comparison.only_second) == (2, 1, 2)
    (row,) = comparison.classes
    assert (row.label, row.count, row.difference) == ("b", 2, 0.5)


def test_unusable_values_null_labels_and_a_class_of_one(store):
    labels = [None, None, None, None, "one", "one", "void"]
    first = publish(store, [1, 1, -np.inf, 1, 1, None, np.nan], labels)
    second = publish(
        store, [2, 2, 2, 7, 3, 3, 1], labels, converged=[True] * 3 + [False] + [True] * 3
    )
    rows = compare_runs(store, first, second).classes
    assert [(r.label, r.count, r.difference, r.p_value, r.shifted) for r in rows] == [
        ("one", 1, 2.0, None, False),
        ("void", 0, None, None, False),
        (None, 2, 1.0, 0.0, True),
    ]


def test_settings_that_differ_include_new_weights_under_an_old_name(store):
    old = {"model": "a", "seed": 0, "workers": 1}
    new = {"model": "a", "seed": 1, "workers": 8, "top_k": 2}
    first = publish(store, [1.0], ["a"], settings=old, weights_sha256=["x"])
    second = publish(store, [1.0], ["a"], settings=new, weights_sha256=["y"])
    assert compare_runs(store, first, second).settings == {
        "seed": (0, 1),
        "top_k": (None, 2),
        "weights_sha256": ("x", "y"),
    }


def test_runs_that_cannot_be_compared_are_refused(store):
    run = publish(store, [1.0], ["a"])
    with pytest.raises(InputError, match="is of kind fit"):
        compare_runs(store, run, publish(store, [], [], kind="fit"))
    for other in (publish(store, [1.0], ["a"], sha256=["other"]), publish(store, [], [])):
        with pytest.raises(InputError, match="share no image"):
            compare_runs(store, run, other)
