import json

import numpy as np
import pyarrow as pa
import pytest
from scipy import stats

from benchmarks.verdict import checked, rows_of, simulated
from flows.cli import main
from orbitlib.files.locations import Location
from orbitlib.report.verdicts import as_markdown
from orbitlib.store.layout import Store
from orbitlib.store.publishing import open_run
from orbitlib.verdict.verdict import Finding, Level, Verdict

LABELS = np.arange(500) % 10
GROWTH = np.random.default_rng(0).normal(4, 0.2, 500)
NOISE = np.random.default_rng(1).normal(0, 0.05, 500)


def levels(before, after):
    status, findings = checked(before, after)
    assert (status == 3) == (findings[0]["level"] == "regressed")
    return {f["topic"]: f["level"] for f in findings if f["level"] != "ok"}


def test_chance_rarely_fails_a_night_and_a_loss_of_ten_points_does():
    """`benchmarks.verdict` measures both rates on more nights."""
    assert sum(checked(*simulated(seed, 0.9))[0] == 3 for seed in range(20)) <= 1
    assert all(checked(*simulated(seed, 0.9, 0.1))[0] == 3 for seed in range(10))


def test_the_numbers_are_those_of_scipy():
    before, after = simulated(0, 0.9, 0.1)
    found = {finding["topic"]: finding["numbers"] for finding in checked(before, after)[1]}
    was, (now, new) = before["correct"].to_numpy(), np.split(after["correct"].to_numpy(), [450])
    lost, gained = int((was & ~now).sum()), int((now & ~was).sum())
    p_value = stats.binomtest(gained, lost + gained, alternative="less").pvalue
    assert found["accuracy"] == pytest.approx(
        {"images": 450, "before": was.mean(), "after": now.mean()}
        | {"lost": lost, "gained": gained, "p_value": p_value}
    )
    counts = [[side.sum(), (~side).sum()] for side in (new, now)]
    assert found["new_accuracy"]["p_value"] == pytest.approx(stats.fisher_exact(counts, "less")[1])
    old = was * before["boundary_distance"].to_numpy()
    distance = now * after["boundary_distance"][:450].to_numpy()
    changes = (2 * (distance - old))[was | now] / (distance + old)[was | now]
    tested = stats.ttest_1samp(changes, np.log(0.9))
    assert found["boundary_distance"]["images"] == len(changes)
    assert found["boundary_distance"]["p_value"] == pytest.approx(tested.pvalue)


def test_a_model_that_lost_a_class_is_not_praised_for_its_distances():
    """It never says that class, so every image is twice as far from the nearest boundary."""
    labels = np.arange(15) % 3
    before = rows_of(labels, correct=labels >= 0, boundary_distance=GROWTH[:15])
    after = rows_of(labels, correct=labels > 0, boundary_distance=2 * GROWTH[:15])
    assert [(each["level"], each["headline"]) for each in checked(before, after)[1]] == [
        (
            "changed",
            "Accuracy went from 100.0% to 66.7%, but a set of 15 images is too small to show a "
            "fall of ten points",
        ),
        ("changed", "Accuracy fell to zero in 1 of 3 classes"),
        ("ok", "The distance to a decision boundary did not clearly move by over a tenth"),
    ]


@pytest.mark.parametrize("images", [59, 60])
def test_a_set_is_called_too_small_just_if_it_hides_a_fall_of_ten_points(images):
    whole, fallen = (
        rows_of(LABELS[:images], correct=np.arange(images) >= wrong) for wrong in (0, images // 10)
    )
    is_too_small = "too small" in checked(whole, whole)[1][0]["headline"]
    assert is_too_small == (checked(whole, fallen)[0] == 0) == (images == 59)


def test_a_fall_under_another_recipe_is_not_put_down_to_the_weights(night):
    for recipe, correct in (("crop; 224×224", LABELS >= 0), ("crop; 64×64", LABELS > 1)):
        found = night("lyapunov", {"recipe": recipe}, lyapunov=rows_of(LABELS, correct=correct))
    assert found["accuracy"].headline.endswith("from 100.0%, under another recipe")
    assert found["recipe"].detail == 'Their recipe was "crop; 224×224", and is "crop; 64×64".'


def test_images_that_were_only_relabelled_are_news(night):
    for labels in (LABELS, np.maximum(LABELS, 1)):
        found = night("lyapunov", lyapunov=rows_of(labels))["inputs"]
    assert (found.level, found.headline) == ("changed", "50 images relabelled")


@pytest.mark.parametrize(
    ("scale", "expected"), [(0.95, None), (0.8, "regressed"), (1.3, "changed")]
)
def test_a_distance_must_fall_by_enough_to_matter(scale, expected):
    before, after = (rows_of(LABELS, boundary_distance=GROWTH * s) for s in (1, scale + NOISE))
    assert levels(before, after).get("boundary_distance") == expected


def test_growth_is_a_regression_only_where_nothing_better_was_measured():
    for known, level in (({}, "regressed"), ({"correct": LABELS > 0}, "changed")):
        before, after = (
            rows_of(LABELS, relative_log_growth=GROWTH + rise, **known) for rise in (0, 0.3 + NOISE)
        )
        assert levels(before, after) == {"growth": level}
        assert levels(after, before) == {"growth": "changed"}


def test_one_class_that_collapses_is_seen_although_the_others_make_up_for_it():
    before, after = (rows_of(LABELS, correct=c) for c in (np.arange(500) >= 60, LABELS > 0))
    assert levels(before, after) == {"class_accuracy": "regressed"}


def test_new_images_that_differ_are_seen_and_copies_are_no_evidence():
    is_new = np.arange(500) >= 450
    rows = rows_of(LABELS, relative_log_growth=GROWTH - is_new, correct=~is_new | (NOISE > 0))
    assert levels(rows[:450], rows) == {"new_accuracy": "regressed", "new_growth": "changed"}
    content = pa.array(np.minimum(np.arange(500), 450))
    before, after = (
        rows_of(np.zeros(500, int), correct=correct).append_column("sha256", content)
        for correct in (np.ones(500, bool), ~is_new)
    )
    assert levels(before, after) == {}


def test_previous_rounding_and_a_check_that_could_not_fail(tmp_path, capsys):
    def publish(job, **columns):
        with open_run(Store(Location.of(tmp_path)), job, "lyapunov") as draft:
            draft.write("lyapunov", rows_of(LABELS, **columns))
            return draft.publish(settings="{}").run_id

    def compared(*words, status=0):
        assert main(["compare", str(tmp_path), *words, "--check", "--format=json"]) == status
        said = capsys.readouterr()
        return said.err or json.loads(said.out)

    ids = [publish("a", relative_log_growth=GROWTH + NOISE * n / 1000) for n in range(3)]
    found = compared("a@previous", "a")
    assert (found["first"], found["second"], found["moved"]) == (ids[1], ids[2], [])
    assert compared(f"{ids[1]}@previous", "a")["first"] == ids[0]
    publish("bare")
    assert "no run before" in compared("bare@previous", "bare", status=2)
    assert "nothing to test" in compared("a", "bare", status=2)


def test_markdown_shows_a_label_as_it_is():
    from markdown_it import MarkdownIt

    label = "_a_ **b** [c](d) ![e](f) <b>g</b> `h` &lt; ~~i~~ \\ j_k\n# l @m http://n www.o.p"
    verdict = Verdict("val", "r1", (Finding("check", Level.OK, "Seen", label),))
    tokens = MarkdownIt("commonmark").enable("strikethrough").parse(as_markdown([verdict]))
    _, (shown,) = (token.children for token in tokens if token.type == "inline")
    assert shown.content.replace("\u2060", "") == "Seen. " + label.replace("\n", " ")
    assert not any(mark in shown.content for mark in ("@m", "://", "www."))
