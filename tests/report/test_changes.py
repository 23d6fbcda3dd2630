"""What the report says of a second night, and of a damaged store."""

import csv
import io
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

from flows.cli import main
from orbitlib.store.notes import note_unchanged

LABELS = ["ant", "bee", "owl"]


def pasted(command, capsys):
    """The rows that a command of the page prints, with its words as a real shell parts them."""
    script = f"orbit() {{ printf '%s\\0' \"$@\"; }}; {command}"
    words = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    assert words.split("\0")[:-1] == shlex.split(command)[1:]
    assert main(shlex.split(command)[1:]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_each_kind_of_change_to_a_file_is_named(lab, capsys):
    first = lab.images(LABELS, each=4)
    lab.lyapunov(first)
    rows = {row["path"]: row for row in first if row["label"] != "owl"}
    rows["0/0.png"] = rows["0/0.png"] | {"sha256": "retouched"}
    rows["0/1.png"] = rows["0/1.png"] | {"label": "bee"}
    rows["0/2.png"] = rows["0/2.png"] | {"label": None, "path": "2.png"}
    rows["0/3.png"] = rows["0/3.png"] | {"path": "0/three.png"}
    rows["copy"] = rows["1/1.png"] | {"path": "1/copy.png"}
    del rows["1/0.png"]
    lab.lyapunov(list(rows.values()), rejects=[{"source": "1/0.png", "reason": "corrupt"}])
    job = lab.report()["photos"]
    changes = job["history"]["changes"]

    assert [(f["change"], f["old_path"], f["path"], f["label"]) for f in changes["files"]] == [
        ("added", "1/copy.png", "1/copy.png", "bee"),
        *(("removed", f"2/{n}.png", f"2/{n}.png", "owl") for n in range(4)),
        ("rejected", "1/0.png", "1/0.png", "bee"),
        ("replaced", "0/0.png", "0/0.png", "ant"),
        ("relabelled", "0/1.png", "0/1.png", "bee"),
        ("relabelled", "0/2.png", "2.png", None),
        ("renamed", "0/3.png", "0/three.png", "ant"),
    ]
    assert {row["label"]: row["state"] for row in changes["classes"]} == {
        "owl": "vanished", None: "new", "ant": "changed", "bee": "changed"
    }  # fmt: skip
    for row in changes["classes"]:
        for side, night in (("before", first), ("after", rows.values())):
            own = [r["relative_log_growth"] for r in night if r["label"] == row["label"]]
            assert row[f"count_{side}"] == len(own)
            assert row[f"mean_{side}"] == (pytest.approx(np.mean(own), rel=1e-5) if own else None)
    assert job["findings"][-1]["answer"] == "1 class vanished: owl"
    listed = pasted(changes["query"], capsys)
    assert [sum(row["run"] == run for row in listed) for run in ("before", "after")] == [9, 5]


def test_three_new_images_are_named_with_their_class(lab):
    first = lab.images(LABELS)
    lab.lyapunov(first)
    lab.lyapunov(first + lab.images(["ant"], each=3, seed=1, first=8))
    finding = lab.answer("changed")
    assert finding.answer == "3 images added in ant"
    assert finding.detail.startswith("ant: 8 → 11 images, mean relative_log_growth ")
    assert "Added: 0/10.png, 0/8.png, 0/9.png." in finding.detail


def test_a_class_that_vanished_long_ago_keeps_its_curve(lab):
    for labels in (LABELS, LABELS, LABELS[:2], LABELS[:2]):
        lab.lyapunov(lab.images(labels))
    job = lab.report()["photos"]
    curves = job["history"]["curves"]
    assert curves["gone"] == ["owl"]
    assert curves["changes"][curves["labels"].index("owl")][1:] == [0, None, None]
    assert job["findings"][-1]["answer"] == "Nothing: the input is the same"


def test_every_new_reject_is_listed_even_if_another_has_gone(lab, capsys):
    for names in ("abcd", "bcdz"):
        rejects = [{"source": f"{name}.png", "reason": f"corrupt: at {name}"} for name in names]
        lab.lyapunov(lab.images(LABELS), rejects=rejects)
    finding, changes = lab.answer("changed"), lab.report()["photos"]["history"]["changes"]
    assert (finding.answer, finding.tone) == ("The rejected inputs changed", "warn")
    assert "Newly rejected: z.png (corrupt: at z)." in finding.detail
    for listed in (changes["rejects"]["listed"], pasted(changes["rejects_query"], capsys)):
        assert [(row["source"], row["reason"]) for row in listed] == [("z.png", "corrupt: at z")]


def test_a_job_that_keeps_one_run_is_not_called_new(lab):
    for reused in (0, 24):
        lab.lyapunov(lab.images(LABELS), keep=1, reused=reused)
    assert lab.answer("changed").answer == "No image is new or altered"


def test_a_job_that_found_its_input_unchanged_says_so_until_its_next_run(lab):
    note_unchanged(lab.store, lab.fit({None: {"error": np.ones(8)}}))
    run = lab.fit({None: {"error": np.ones(12)}})
    assert lab.answer("changed").answer == "1 file replaced in (no label)"
    for unchanged in (run, lab.ensemble([])):
        note_unchanged(lab.store, unchanged)
        assert lab.answer("changed", unchanged.job).answer == "Nothing: the input is the same"
    assert lab.report()["scan"]["history"]["changes"] is None


def test_the_files_of_a_cloud_are_compared(lab, capsys):
    def tiles(**shapes):
        coordinates = [np.random.default_rng(seed).random((8, 3)) for seed, _ in shapes.values()]
        return {
            "source": np.repeat(list(shapes), 8),
            "row": np.tile(np.arange(8), len(shapes)),
            "label": np.repeat([label for _, label in shapes.values()], 8),
            "coordinates": np.concatenate(coordinates),
            "error": np.ones(8 * len(shapes)),
        }

    lab.fit({None: tiles(a=(0, "road"), b=(1, "road"), c=(2, "road"), d=(3, "tree"))})
    lab.fit({None: tiles(a=(0, "road"), b=(9, "road"), c=(2, "roof"), e=(4, "road"))})
    job = lab.report()["scan"]
    changes = job["history"]["changes"]
    assert {file["path"]: file["change"] for file in changes["files"]} == {
        "b": "replaced", "c": "relabelled", "d": "removed", "e": "added"
    }  # fmt: skip
    assert job["findings"][-1]["answer"] == "1 class vanished: tree"
    assert {"source": "d", "before": "8", "after": "0"} in pasted(changes["query"], capsys)


@pytest.mark.parametrize(
    "reason", ["corrupt", None, "it's \"$HOME\" `x` \\ !'; --", "two\nlines", "é" * 300]
)
def test_the_command_for_a_reason_lists_its_rejects_once_and_no_others(lab, capsys, reason):
    rejects = [{"source": f"{n}.png", "reason": reason and f"{reason}: {n}"} for n in range(7)]
    rejects.append({"source": "other.png", "reason": "empty file"})
    lab.series({step: lab.images(LABELS) for step in (1, 2)}, rejects=rejects)
    commonest = lab.report()["training"]["history"]["rejects"][0]
    lab.lyapunov(lab.images(LABELS), "training")
    assert commonest["count"] == 7
    listed = pasted(commonest["query"], capsys)
    assert [row["source"] for row in listed] == [f"{n}.png" for n in range(7)]


def spoil(file, how):
    content = bytearray(file.read_bytes())
    content[4 : len(content) // 3] = bytes(len(content) // 3 - 4)
    file.unlink()
    if how != "missing":
        file.write_bytes(content if how == "overwritten" else content[:100])


@pytest.mark.parametrize("how", ["missing", "cut", "overwritten"])
@pytest.mark.parametrize("table", ["lyapunov", "points", "runs"])
def test_a_damaged_job_is_named_and_the_others_are_reported(lab, disc, table, how):
    run = lab.fit({None: disc[1]}, "bad") if table == "points" else None
    run = run or lab.lyapunov(lab.images(LABELS), "bad")
    lab.lyapunov(lab.images(LABELS), "good")
    (file,) = Path(lab.store.folder(table, "bad", run.run_id).path).iterdir()
    spoil(file, how)
    assert lab.report()["good"]["results"]["overall"]["count"] == 24
    words = lab.output.read_text("utf-8").partition("<section")[0]
    if (table, how) != ("runs", "missing"):  # without that row, the run was never published
        assert str(file) in words
        assert "job" in words.partition(str(file))[2][:40]


@pytest.mark.parametrize("how", ["missing", "overwritten"])
def test_a_damaged_earlier_run_costs_only_the_comparison(lab, how):
    first = lab.lyapunov(lab.images(LABELS))
    lab.lyapunov(lab.images(LABELS, each=9))
    (file,) = Path(lab.store.folder("lyapunov", "photos", first.run_id).path).iterdir()
    spoil(file, how)
    job = lab.report()["photos"]
    assert job["results"]["overall"]["count"] == 27
    assert job["findings"][-1]["answer"] == "The run before cannot be compared"
    assert [str(file) in fault for fault in job["damage"]] == [True]
