"""A job as a whole: its counted rows, its store's permissions, and its removal."""

import io
import os
import subprocess
import sys
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from flows.cli import main
from orbitlib.errors import OrbitError
from orbitlib.files.locations import Location
from orbitlib.files.patterns import matching
from orbitlib.store import publishing
from orbitlib.store.layout import Store
from orbitlib.store.notes import Due, mark, note_due, read_due
from orbitlib.store.publishing import open_run, unfinished_runs
from orbitlib.verdict.night import read_verdicts
from tests.store import writers
from tests.store.readers import read_latest

SWEEP = ["ensemble", "--widths", "2", "--variances", "1", "--job", "sweep"]


def files(root):
    return [entry.path for entry in Location.of(root).entries(recursive=True) if entry.is_file]


@pytest.mark.parametrize("fault", ["never written", "not moved", "not listed"])
def test_a_run_with_fewer_rows_than_it_counted_publishes_nothing(tmp_path, monkeypatch, fault):
    writers.publish(tmp_path, 1.0)
    store = Store(Location.of(tmp_path))
    with (
        pytest.raises(OrbitError, match=r"counted \d rows of lyapunov, .* nothing was published"),
        open_run(store, "night", "lyapunov") as draft,
    ):
        draft.write("lyapunov", pa.table({"path": ["a", "b"]}))
        if fault == "never written":
            draft.expect("lyapunov", 3)
        elif fault == "not moved":
            monkeypatch.setattr(publishing, "move", lambda source, target: None)
        else:
            draft.pending("lyapunov").remove()
        draft.publish(settings="{}")
    assert (len(store.runs()), [run.state for run in unfinished_runs(store)]) == (1, ["failed"])
    assert read_latest("pandas", tmp_path, "lyapunov", "exponent") == [(1,), (1,)]


def test_googles_unmarked_folders_are_listed_matched_and_pruned(gcs):
    store = Store(Location.of(gcs("store")))
    with pytest.raises(ZeroDivisionError), open_run(store, "night", "lyapunov"):
        raise ZeroDivisionError("no luck")
    assert [run.error for run in unfinished_runs(store)] == ["no luck"]
    for value, job in ((1.0, "night"), (2.0, "night2"), (3.0, "night")):
        writers.publish(store.root, value, job, keep=1, grace=0)
    assert [entry.base_name for entry in (store.root / "runs").entries()] == [
        "job=night",
        "job=night2",
    ]
    assert len(matching(store.root / "lyapunov/job=*/run_id=*/*.parquet")) == 4
    assert len(matching(store.root / "lyapunov/**/part-00000.parquet")) == 2
    assert read_latest("pandas", store.root, "lyapunov_classes", "mean") == [(2,), (3,)]


@pytest.mark.parametrize("folder", ["runs", "latest/runs"])
def test_a_folder_that_cannot_be_written_is_found_at_the_start(tmp_path, folder):
    writers.publish(tmp_path, 1.0)
    (tmp_path / folder).chmod(0o555)
    as_user = ["setpriv", "--bounding-set=-dac_override"] * (not os.geteuid())
    command = [*as_user, sys.executable, "-m", "flows", *SWEEP, "--out", tmp_path]
    ending = subprocess.run(command, capture_output=True, text=True)
    (tmp_path / folder).chmod(0o755)
    assert (ending.returncode, "Starting Ray" in ending.stderr) == (2, False)
    assert f"{tmp_path / folder} is not a folder that can be written" in ending.stderr


@pytest.mark.parametrize("denied", ["PUT", "DELETE", "x-amz-copy-source"])
def test_a_bucket_that_denies_a_step_of_publishing_is_found_at_the_start(faulty_s3, capsys, denied):
    with faulty_s3.door(
        lambda r: "403" if denied == r.method or denied in r.headers else None
    ) as uri:
        assert main([*SWEEP, "--out", uri("store")]) == 2
    assert "cannot be written" in capsys.readouterr().err


@pytest.mark.parametrize("root", ["local", "s3", "gcs"], indirect=True)
def test_forget_removes_one_job_and_nothing_else(root):
    store, now = Store(Location.of(root)), datetime.now(UTC)
    writers.publish(root, 0.0, "trial-2")
    note_due(store, "both", Due(["trial", "trial-2"], now, now))
    before = files(root)
    note_due(store, "alone", Due(["trial"], now, now))
    for value in (1.0, 2.0):
        writers.publish(root, value, "trial", keep=1)
    mark(store, store.latest("trial"), "sent", ["loss"])
    with pytest.raises(OSError), open_run(store, "trial", "lyapunov", jobs_file="trials") as draft:
        (draft.work / "shards/0.parquet").write(b"half")
        (store.root / "_index/trial/clouds.json").write(b"{}")
        raise OSError("abandoned")
    assert main(["forget", root, "--job", "trial", "--yes"]) == 0
    assert files(root) == before
    assert [due.jobs for due in read_due(store)] == [["trial-2"]]


def test_forget_asks_first_and_clears_a_trial_that_never_finished(tmp_path, monkeypatch, capsys):
    store = Store(Location.of(tmp_path))
    with pytest.raises(OSError), open_run(store, "trial", "lyapunov"):
        raise OSError("abandoned")
    for job, answer, status in [
        *(("trial", answer, 2) for answer in ("", "\n", "no\n")),
        *((job, "y\n", 2) for job in ("tria", "..", "")),
        ("trial", "y\n", 0),
    ]:
        assert len(read_verdicts(store)) == 1
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        assert main(["forget", str(tmp_path), "--job", job]) == status
    assert 'Remove job "trial" and its 0 runs' in capsys.readouterr().err
    assert (read_verdicts(store), list(tmp_path.rglob("*trial*"))) == ([], [])
