"""A run's own findings claim what its rows show, and no more."""

import numpy as np
import pytest
from scipy import stats

from orbitlib.verdict.standouts import least_accurate, sides

SHAPES = {
    "normal": lambda rng, classes: rng.normal(size=len(classes)),
    "skewed": lambda rng, classes: rng.lognormal(0, 1.5, len(classes)),
    "heavy tails": lambda rng, classes: rng.standard_cauchy(len(classes)),
    "ties": lambda rng, classes: rng.integers(3, size=len(classes)),
}


def images(each, shifts=(), seed=0):
    """Ten classes, of which the first are moved by `shifts` standard deviations."""
    labels = np.repeat(np.arange(10), each)
    noise = np.random.default_rng(seed).normal(size=len(labels))
    exponent = 0.4 + 0.02 * (noise + np.pad(shifts, (0, 10 - len(shifts)))[labels])
    shared = {"depth": [10] * len(labels), "converged": [True] * len(labels)}
    return shared | {"path": np.arange(len(labels)), "label": labels, "exponent": exponent}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("sizes", [[6] * 3, [40, 400], [5] * 102, [1, 2, 3, 10, 30, 300] * 3])
def test_chance_alone_rarely_names_a_class(shape, sizes):
    rng, classes = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    alarms = [sides(classes, SHAPES[shape](rng, classes)).any() for _ in range(500)]
    assert np.mean(alarms) <= 0.05


@pytest.mark.parametrize("sizes", [[40, 400], [400, 40], [20] * 20])
def test_a_class_that_is_only_more_varied_is_rarely_named(sizes):
    rng, classes = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    alarms = [sides(classes, rng.normal(0, 1 + (classes % 4 == 0))).any() for _ in range(500)]
    assert np.mean(alarms) <= 0.05


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("shift", "above"), [(0, []), (2, ["0"])])
def test_a_planted_class_is_named_and_no_other(night, seed, shift, above):
    found = night("lyapunov", lyapunov=images(12, [shift], seed))
    assert found["sensitivity"].numbers["above"] == above


def test_one_low_class_does_not_make_the_others_high(night):
    found = night("lyapunov", lyapunov=images(400, [-5]))["sensitivity"]
    assert (found.numbers["above"], found.numbers["below"]) == ([], ["0"])


def test_copies_of_an_image_are_no_evidence(night):
    columns = images(8)
    rows = [*range(80), *[columns["exponent"].argmax()] * 30]
    copied = {name: np.take(values, rows) for name, values in columns.items()}
    found = night("lyapunov", lyapunov=copied | {"path": np.arange(110), "sha256": rows})
    assert found["sensitivity"].numbers["above"] == []


def test_exponents_that_are_null_infinite_or_not_converged_are_passed_over(night):
    unusable = {"path": list("abcd"), "exponent": [None, -np.inf, np.nan, 9], "depth": [10] * 4}
    unusable["converged"] = [False, True, True, False]
    found = night("lyapunov", lyapunov=unusable)["sensitivity"]
    assert (found.level, found.headline) == ("changed", "No image has an exponent")
    one = unusable | {"exponent": [None, -np.inf, 0.5, 9]}
    assert night("lyapunov", lyapunov=one)["sensitivity"].headline.endswith("image is c")


def test_the_least_accurate_classes_are_those_of_fishers_test():
    rights = [40, 39, 38, 40, 35, 30, 22, 40]
    classes = [{"label": n, "count": 40, "right": right} for n, right in enumerate(rights)]
    tables = ([[r, 40 - r], [sum(rights) - r, 280 - sum(rights) + r]] for r in rights)
    chances = np.array([stats.fisher_exact(table, "less").pvalue for table in tables])
    assert list(np.flatnonzero(chances <= 0.02 / 8)) == [6]
    assert [each.label for each in least_accurate(classes)] == [6]


def test_chaos_is_given_width_by_width_and_only_beyond_chance(night):
    chaotic = {4: [], 12: [2.8, 64], 256: [2, 2.8, 1000]}
    widths, variances = np.repeat(list(chaotic), 5), np.tile([1, 2, 2.8, 64, 1000], 3)
    is_chaotic = [variance in chaotic[w] for w, variance in zip(widths, variances, strict=True)]
    cells = {"activation": ["tanh"] * 15, "width": widths, "variance": variances}
    cells |= {"exponent": np.where(is_chaotic, 0.1, 0.045)}
    cells |= {"standard_error": np.where(is_chaotic, 0.01, 0.033)}
    found = night("ensemble", {"networks": 8}, ensemble=cells)["chaos"]
    assert found.headline == "Chaos begins at width 12, for variances 2.8 to 64"
    assert found.detail.startswith("At width 256, it is there for variances 2 to 2.8 and 1,000.")
    assert "may confirm 10 cells" in found.detail
