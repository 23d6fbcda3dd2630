"""The answers claim what the data shows, and no more."""

import numpy as np
import pytest
from scipy import stats

from orbitlib.verdict.accuracy import least_accurate
from orbitlib.verdict.standouts import sides
from orbitlib.verdict.two_runs import compare_runs

TEN = [f"class {index}" for index in range(10)]
SHAPES = {
    "normal": lambda rng, classes: rng.normal(size=len(classes)),
    "skewed": lambda rng, classes: rng.lognormal(0, 1.5, len(classes)),
    "heavy tails": lambda rng, classes: rng.standard_cauchy(len(classes)),
    "ties": lambda rng, classes: rng.integers(3, size=len(classes)),
}


def raised(rows, label, by):
    return [row | {"exponent": row["exponent"] + by * (row["label"] == label)} for row in rows]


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


def test_reports_name_a_planted_class_and_no_other(lab):
    for seed in range(4):
        rows = lab.images(TEN, each=12, seed=seed, step=0)
        lab.lyapunov(rows, f"plain{seed}")
        lab.lyapunov(raised(rows, TEN[seed], 0.04), f"planted{seed}")
    answers = {name: job["findings"][0]["answer"] for name, job in lab.report().items()}
    assert [answers[f"plain{seed}"] for seed in range(4)] == ["No class stands out"] * 4
    assert [answers[f"planted{seed}"] for seed in range(4)] == TEN[:4]


def test_one_low_class_does_not_make_the_others_high(lab):
    lab.lyapunov(raised(lab.images(TEN, each=400, step=0), "class 3", -0.1))
    finding = lab.answer("most sensitive")
    assert finding.answer == "No class stands above the rest"
    assert "Less sensitive than the rest: class 3." in finding.detail


def test_copies_of_an_image_are_no_evidence(lab):
    rows = lab.images(TEN, step=0)
    top = max(rows, key=lambda row: row["exponent"])
    lab.lyapunov(rows + [top | {"path": f"copy{index}.png"} for index in range(30)])
    assert lab.answer("most sensitive").answer == "No class stands out"


@pytest.mark.parametrize("per_class", [False, True])
@pytest.mark.parametrize(("scale", "answer"), [(1.05, "No class stands out"), (1.3, "tree")])
def test_a_class_fits_worst_only_by_enough_to_matter(lab, per_class, scale, answer):
    """With this many points, 5% is far beyond chance."""
    labels = np.repeat(["roof", "road", "tree"], 8000)
    errors = np.random.default_rng(0).gamma(20, 0.002, len(labels))
    errors[labels == "tree"] *= scale
    each = {label: {"error": errors[labels == label]} for label in ("roof", "road", "tree")}
    lab.fit(each if per_class else {None: {"error": errors, "label": labels}})
    assert lab.answer("fit worst").answer == answer


@pytest.mark.parametrize(
    ("options", "answer"),
    [
        ({"local_pca_error": 0.02}, "Yes, a close fit"),
        ({"local_pca_error": 0.005}, "A close fit, but local PCA is closer"),
        ({"charts": 4, "settings": {"tolerance": 0.001}}, "It misses its tolerance"),
    ],
)
def test_a_fit_is_held_against_local_pca_and_its_tolerance(lab, options, answer):
    lab.fit({None: {"error": np.full(40, 0.01)}}, **options)
    assert lab.answer("good?").answer == answer


def test_the_least_accurate_classes_are_those_of_fishers_test():
    rights = [40, 39, 38, 40, 35, 30, 22, 40]
    classes = [{"label": n, "count": 40, "right": right} for n, right in enumerate(rights)]
    tables = ([[r, 40 - r], [sum(rights) - r, 280 - sum(rights) + r]] for r in rights)
    chances = np.array([stats.fisher_exact(table, "less").pvalue for table in tables])
    assert list(np.flatnonzero(chances <= 0.02 / 8)) == [6]
    assert [each.label for each in least_accurate(classes)] == [6]


def test_models_are_compared_as_orbit_compare_does_even_against_their_exponents(lab):
    shallow = lab.images(TEN)
    deep = [
        row | {"exponent": row["exponent"] / 2, "relative_log_growth": 1.1 * 10 * row["exponent"]}
        for row in shallow
    ]
    first, second = lab.lyapunov(shallow, "a", model="a"), lab.lyapunov(deep, "b", model="b")
    overall = compare_runs(lab.store, first, second).overall
    (finding,) = (f for f in lab.report()["b"]["findings"] if "from a?" in f["question"])
    assert finding["answer"] == "Relative growth rose"
    assert f"relative_log_growth differs by {overall.difference:+.3g}" in finding["detail"]


def test_chaos_is_given_width_by_width_and_only_beyond_chance(lab):
    chaotic = {4: [], 12: [2.8, 64], 256: [2, 2.8, 1000]}
    lab.ensemble(
        [
            {"activation": "tanh", "width": width, "variance": variance}
            | {"exponent": 0.1 if variance in chaotic[width] else 0.045}
            | {"standard_error": 0.01 if variance in chaotic[width] else 0.033}
            for width in chaotic
            for variance in (1, 2, 2.8, 64, 1000)
        ]
    )
    finding = lab.answer("chaotic")
    assert finding.answer == "First at width 12, for variances 2.8 to 64"
    assert finding.detail.startswith("At width 256, for variances 2 to 2.8 and 1,000.")
    assert "In 10 more the exponent is above zero" in finding.detail
