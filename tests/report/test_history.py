import numpy as np
import pandas as pd
import pytest
from scipy import stats

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.report import write_report
from orbitlib.store.publishing import open_run
from orbitlib.verdict import history

LABELS = ["ant", "bee", None]


def moved(rows, by, labels=LABELS):
    return [
        row | {"relative_log_growth": row["relative_log_growth"] + by}
        | {"exponent": row["exponent"] + by / 10}
        if row["label"] in labels
        else row
        for row in rows
    ]  # fmt: skip


def flags(job):
    return [[(s["label"], s["cause"]) for s in run["shifts"]] for run in job["history"]["runs"]]


def test_only_real_shifts_are_flagged(lab):
    first = lab.images(LABELS)
    reseeded = moved(first, 1e-5)
    retrained = moved(reseeded, 0.1, [None])
    arrivals = moved(lab.images(LABELS, each=5, seed=1, first=100), 1.5, ["bee"])
    nights = [first, first, reseeded, retrained, retrained + arrivals]
    for rows, seed in zip(nights, [0, 0, 1, 1, 1], strict=True):
        lab.lyapunov(rows, seed=seed, workers=len(rows))
    job = lab.report()["photos"]

    assert flags(job) == [[], [], [], [(None, "same")], [("bee", "new")]]
    runs, curves = job["history"]["runs"], job["history"]["curves"]
    assert [run["settings"] for run in runs] == [{}, {}, {"seed": ["0", "1"]}, {}, {}]
    assert job["findings"][-1]["answer"] == "1 class shifted: bee"
    assert "bee: 8 → 13 images" in job["findings"][-1]["detail"]

    new, old = (
        pd.DataFrame(r).query("label == 'bee'").relative_log_growth for r in (arrivals, retrained)
    )
    (shift,) = runs[-1]["shifts"]
    new = new.mean() + (new - new.mean()) * max(1, old.std() / new.std())
    welch = stats.ttest_ind(new, old, equal_var=False).confidence_interval()
    assert [shift["ci_low"], shift["ci_high"]] == pytest.approx(list(welch), rel=1e-5)

    for label, changes in zip(curves["labels"], curves["changes"], strict=True):
        own = ([r["relative_log_growth"] for r in rows if r["label"] == label] for rows in nights)
        means = list(map(np.mean, own))
        assert np.cumsum(changes) * curves["unit"] == pytest.approx(means, abs=1e-4)


def test_a_class_whose_error_grows_is_flagged(lab):
    rng = np.random.default_rng(0)
    for scales in ([1, 1], [1.05, 1], [1.05, 2]):
        errors = np.abs(rng.normal(1, 0.1, (2, 2000))) * np.array(scales)[:, None]
        lab.fit({"roof": {"error": errors[0]}, "tree": {"error": errors[1]}})
    assert flags(lab.report()["scan"]) == [[], [], [("tree", "error")]]


def test_steps_beyond_the_budget_are_marked_untested(lab, monkeypatch):
    monkeypatch.setattr(history, "TESTED_ROWS", 1)
    for night in range(3):
        lab.lyapunov(moved(lab.images(LABELS), night))
    runs = lab.report()["photos"]["history"]["runs"]
    assert [(run["tested"], run["shifted"]) for run in runs] == [(False, 0), (False, 0), (True, 3)]


def test_a_long_history_is_read_at_even_steps(lab, monkeypatch):
    monkeypatch.setattr(history, "FOLLOWED_ROWS", 3 * 24)
    for night in range(8):
        lab.lyapunov(moved(lab.images(LABELS), night * 1e-3))
    curves = lab.report()["photos"]["history"]["curves"]
    assert curves["steps"] == [0, 1, 4, 6, 7]
    assert np.diff(curves["overall"]) == pytest.approx([1e-3, 3e-3, 2e-3, 1e-3], abs=2e-5)


def test_rejects_are_counted_by_the_kind_of_reason(lab):
    reasons = ["empty file", "corrupt: at byte 1", "corrupt: at byte 2"]
    rejects = [{"source": f"{index}.jpg", "reason": text} for index, text in enumerate(reasons)]
    lab.lyapunov(lab.images(LABELS))
    lab.lyapunov(lab.images(LABELS), rejects=rejects)
    job = lab.report()["photos"]
    assert [
        (row["kind"], row["count"], [example["source"] for example in row["examples"]])
        for row in job["history"]["rejects"]
    ] == [("corrupt", 2, ["1.jpg", "2.jpg"]), ("empty file", 1, ["0.jpg"])]
    assert job["findings"][-1]["tone"] == "warn"
    assert "Newly rejected: 0.jpg (empty file), 1.jpg" in job["findings"][-1]["detail"]


def test_a_failed_run_is_announced_even_if_its_job_never_finished(lab):
    with pytest.raises(RuntimeError), open_run(lab.store, "photos", "lyapunov"):
        raise RuntimeError("the <disk> is full")
    assert lab.report("photos") == {}
    assert "the &lt;disk&gt; is full" in lab.output.read_text("utf-8")


def test_a_kind_without_a_section_is_reported_plainly(lab):
    for rows in (1, 1200):
        with open_run(lab.store, "count", "census") as draft:
            draft.publish(settings='{"region": "north"}', rows=rows)
    job = lab.report()["count"]
    assert [finding["answer"] for finding in job["findings"]] == ["1,200 rows"]
    assert (job["title"], job["settings"], job["damage"]) == ("census", {"region": "north"}, [])
    assert len(job["history"]["runs"]) == 2


def test_one_job_can_be_chosen(lab):
    for job in ("cats", "dogs"):
        lab.lyapunov([], job)
    assert list(lab.report("dogs")) == ["dogs"]
    with pytest.raises(InputError, match="Its jobs: cats, dogs"):
        lab.report("birds")
    with pytest.raises(InputError, match="this is a folder"):
        write_report(lab.store, Location.of(lab.folder))
