"""Accuracy, the distance to a boundary, and how they move over training."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

LABELS = ["ant", "bee", "cat", None]


def judged(lab, step):
    """Bees are mostly taken for ants. Training raises growth and accuracy."""
    rng, rows = np.random.default_rng(step), lab.images(LABELS, each=30, step=0)
    for row in rows:
        is_right = bool(rng.random() < (0.2 if row["label"] == "bee" else 0.8 + step / 200))
        row["boundary_distance"] = np.exp(-40 * (row["exponent"] - 0.4) + rng.normal(0, 0.5))
        row["margin"] = rng.random()
        row["relative_log_growth"] += step / 100
        row["exponent"] -= step / 1000
        row["correct"] = row["label"] and is_right
        row["predicted_label"] = row["label"] if is_right else "ant"
    return rows


def test_accuracy_and_fragile_images_agree_with_pandas(lab):
    frame = pd.DataFrame(rows := judged(lab, 30))
    lab.lyapunov(rows)
    job = lab.report()["photos"]
    data, known = job["results"], frame.dropna(subset="label")
    assert data["accuracy"]["accuracy"] == pytest.approx(known.correct.mean(), rel=1e-5)
    for row in data["accuracy"]["classes"]:
        right = known[known.label == row["label"]].correct.sum()
        wilson = stats.binomtest(right, 30).proportion_ci(method="wilson")
        found = [row[name] for name in ("accuracy", "ci_low", "ci_high")]
        assert found == pytest.approx([right / 30, *wilson], rel=1e-5)
    assert [data["accuracy"]["classes"][0][key] for key in ("label", "mistake")] == ["bee", "ant"]
    assert job["findings"][1]["answer"].endswith("right; worst on bee")

    nearest = frame.nsmallest(16, "boundary_distance")
    assert [image["path"] for image in data["fragile"]] == list(nearest.path)
    rho = stats.spearmanr(frame.exponent, frame.boundary_distance).statistic
    assert job["findings"][2]["answer"] == "Yes"
    assert f"boundary_distance is {rho:+.2f}" in job["findings"][2]["detail"]


def test_a_series_has_curves_and_is_otherwise_its_last_checkpoint(lab):
    checkpoints = {step: judged(lab, step) for step in (2, 10, 30)}
    rejects = [{"source": "bad.png", "reason": "empty file"}]
    lab.series(checkpoints, rejects=rejects)
    lab.lyapunov(checkpoints[30], "last", rejects)
    series, last = (lab.report(job)[job] for job in ("training", "last"))
    training = series["results"].pop("training")
    assert series["results"] | {"training": None} == last["results"]
    assert series["history"]["rejects"][0]["count"] == 1

    assert training["steps"] == [2, 10, 30]
    frames = [pd.DataFrame(rows).astype({"correct": float}) for rows in checkpoints.values()]
    for name, column, how in (
        ("growth", "relative_log_growth", "mean"),
        ("accuracy", "correct", "mean"),
        ("boundary", "boundary_distance", "median"),
    ):
        curve = training["curves"][name]
        assert curve["overall"] == pytest.approx([f[column].agg(how) for f in frames], rel=1e-5)
        bees = np.cumsum(curve["changes"][curve["labels"].index("bee")]) * curve["unit"]
        assert bees == pytest.approx(
            [f[f.label == "bee"][column].agg(how) for f in frames], abs=1e-4
        )
    assert "relative_log_growth differs by +0.28" in lab.answer("training", "training").detail


def test_a_checkpoint_that_got_worse_is_the_headline(lab):
    good = judged(lab, 30)
    bad = [row | {"correct": row["correct"] and n % 2 == 0} for n, row in enumerate(good)]
    lab.series({1: good, 2: bad})
    finding = lab.answer("training")
    assert (finding.answer[:18], finding.tone) == ("Accuracy fell from", "bad")
    words = lab.output.read_text("utf-8")
    assert re.search(r'"headline">(.*?)<', words)[1] == finding.answer
    assert re.search(r'"answer">(.*?)<', words)[1] == finding.answer


def test_a_new_checkpoint_is_no_new_image(lab):
    for steps in ((2,), (2, 10)):
        lab.series({step: judged(lab, step) for step in steps})
    assert lab.report()["training"]["history"]["changes"]["counts"] == {}
    assert "Changed: checkpoint" in lab.answer("changed").detail
