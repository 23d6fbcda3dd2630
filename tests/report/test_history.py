"""What the page shows of earlier nights, and of a damaged store."""

import csv
import io
import shlex
import subprocess

import pytest

from flows.cli import main
from orbitlib.files.locations import Location
from orbitlib.report import history
from orbitlib.report.cards import Limits, command, literal
from orbitlib.store.layout import Store
from orbitlib.store.publishing import open_run
from tests.report.conftest import LINK, Report


def pasted(line, capsys):
    """The rows that a command of the page prints, with its words as a real shell parts them."""
    script = f"orbit() {{ printf '%s\\0' \"$@\"; }}; {line}"
    words = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout
    capsys.readouterr()
    assert main(words.split("\0")[:-1]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


def test_each_kind_of_change_to_a_file_is_named(report):
    files = report.table("photos", "Files that changed").fillna("")
    assert files.to_numpy().tolist() == [
        ["photos/new.png", "added", "red", "", ""],
        ["photos/kind_69.png", "removed", "kind_69", "", ""],
        ["photos/0-0.png", "rejected", "red", "", ""],
        ["photos/0-1.png", "replaced", "red", "", ""],
        ["photos/0-2.png", "relabelled", "kind_00", "", "red"],
        ["photos/moved.png", "renamed", "red", "photos/0-3.png", ""],
    ]
    assert list(report.table("photos", "New rejects").File) == ["photos/0-0.png"]
    assert list(report.table("site", "Files that changed").Change) == ["replaced"]


def test_changed_classes_have_their_counts_and_means(report, stored):
    classes = report.table("photos", "Classes that changed").set_index("Class")
    assert dict(classes.State) == {"kind_69": "vanished", "red": "changed", "kind_00": "changed"}
    for side, night in (("before", -2), ("after", -1)):
        growth = stored("lyapunov", "photos", night).groupby("label").relative_log_growth
        counts, means = growth.size().reindex(classes.index), growth.mean().reindex(classes.index)
        assert list(classes[f"Count {side}"]) == list(counts.fillna(0))
        assert list(classes[f"Mean {side}"]) == pytest.approx(list(means), rel=1e-5, nan_ok=True)


def test_each_class_has_a_line_even_if_it_has_gone(report, stored):
    lines = report.traces("photos", "Classes across runs")
    nights = [stored("lyapunov", "photos", night) for night in range(3)]
    overall = [night.relative_log_growth.mean() for night in nights]
    assert lines["all classes"]["y"] == pytest.approx(overall, rel=1e-5)
    own = [night.relative_log_growth[night.label == LINK].mean() for night in nights]
    assert lines[LINK]["y"] == pytest.approx(own, rel=1e-5)
    assert [mean is None for mean in lines["kind_69"]["y"]] == [False, False, True]


def test_a_long_history_is_read_at_even_steps_and_at_its_ends():
    assert history.runs_to_read(8, 2.5 * history.READ_ROWS) == [0, 1, 4, 6, 7]


def test_a_list_that_is_cut_short_has_a_command_for_all_of_it(store, monkeypatch, capsys):
    limits = Limits(**vars(Limits.among(1)) | {"rows": 0})
    monkeypatch.setattr(Limits, "among", lambda jobs: limits)
    report = Report(store, "photos")
    for title in ("New rejects", "Rejects"):
        listed = pasted(report.block("photos", title, "command"), capsys)
        assert [row["source"] for row in listed] == ["photos/0-0.png"]


def test_the_commands_for_changed_files_run(store, capsys):
    opened = Store.existing(store)
    lines = {
        job: command(opened, history.changed_files_sql(*opened.runs(job)[-2:]))["command"]
        for job in ("photos", "site")
    }
    sides = [row["run"] for row in pasted(lines["photos"], capsys)]
    assert (sides.count("before"), sides.count("after")) == (5, 4)
    assert pasted(lines["site"], capsys) == [
        {"source": "site.parquet", "before": "2000", "after": "2000"}
    ]


@pytest.mark.parametrize("text", [LINK, "it's \"$HOME\" `x` \\ !'; --", "two\nlines"])
def test_a_users_text_survives_the_shell_and_the_query(store, capsys, text):
    line = command(Store.existing(store), f"SELECT {literal(text)} AS text")["command"]
    assert pasted(line, capsys) == [{"text": text}]
    assert shlex.split(line)[2] == str(store)


def spoil(folder, how):
    file = max(folder.iterdir(), key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[4 : len(content) // 3] = bytes(len(content) // 3 - 4)
    file.unlink()
    if how != "missing":
        file.write_bytes(content if how == "overwritten" else content[:100])
    return str(file)


def only(copy, *jobs):
    """Without the other jobs, which would only take time."""
    for folder in (copy / "runs").iterdir():
        if folder.name.removeprefix("job=") not in jobs:
            folder.rename(copy.parent / folder.name)
    return copy


@pytest.mark.parametrize("how", ["missing", "cut", "overwritten"])
@pytest.mark.parametrize(("table", "job"), [("lyapunov", "training"), ("points", "disc")])
def test_a_damaged_job_is_named_and_the_others_are_reported(copy, table, job, how):
    file = spoil(max((copy / table / f"job={job}").iterdir()), how)
    report = Report(only(copy, job, "sweep"))
    assert (report.cards[job], report.titles("sweep")[0]) == ([], "Phase diagram")
    assert file in report.text.partition("<section")[0]


def test_a_damaged_row_of_runs_is_named(copy):
    file = spoil(max((copy / "runs/job=gate").iterdir()), "cut")
    assert file in Report(only(copy, "gate", "sweep")).text.partition("<section")[0]


@pytest.mark.parametrize("table", ["point_classes", "points", "findings"])
def test_a_damaged_earlier_run_costs_only_its_part_of_the_history(copy, table):
    file = spoil(min((copy / table / "job=site").iterdir()), "overwritten")
    report = Report(copy, "site")
    assert {"What moved", "Runs"} <= set(report.titles("site"))
    assert report.text.count(file) == 1


def test_a_failed_night_leads_and_the_last_finished_run_follows(copy):
    words = ["fit", str(copy / "gone.npy"), "--out", str(copy), "--job"]
    for job in ("site", "never"):
        assert main([*words, job]) == 2
    report = Report(only(copy, "site", "sweep"))
    assert report.headlines[:2] == ["The run failed"] * 2
    assert list(report.cards) == ["site", "sweep"]
    assert "What moved" in report.titles("site")


def test_a_kind_without_a_section_is_reported_plainly(tmp_path):
    for rows in (1, 1200):
        with open_run(Store(Location.of(tmp_path / "store")), "count", "other") as draft:
            draft.publish(settings='{"region": "north"}', rows=rows)
    report = Report(tmp_path / "store")
    assert report.block("count", "", "figures") == [["Rows", 1200]]
    assert list(report.table("count", "Runs").Rows) == [1200, 1]


def test_a_wrong_job_or_output_is_refused(store, capsys):
    assert main(["report", str(store), "--job", "birds"]) == 2
    assert main(["report", str(store), "--output", str(store)]) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "Its jobs: bare, curves" in first
    assert "is a folder" in second
