import itertools
import multiprocessing
import os
import resource
import signal
import threading
import time
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from orbitlib.errors import InputError, OrbitError
from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.locks import JobLock
from orbitlib.store.missing import InputCount
from orbitlib.store.parts import write_part
from orbitlib.store.publishing import open_run, unfinished_runs
from orbitlib.store.query import connect
from tasks.lyapunov.settings import LyapunovJob
from tests.store import writers
from tests.store.readers import FAILURES, read_latest

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["pytest", "pandas", "tests.store.writers"])


def whole_run(root):
    """The value of the latest run, if all of its tables agree on it."""
    with connect(root) as store:
        (mean,), *others = store.sql("SELECT mean FROM lyapunov_classes").fetchall()
        rows = store.sql("SELECT path, exponent FROM lyapunov ORDER BY path").fetchall()
        ((listed, stored),) = store.sql(
            "SELECT sum(rows), (SELECT count(*) FROM lyapunov_history) FROM runs"
        ).fetchall()
    assert (rows, others, listed) == ([("a", mean), ("b", mean)], [], stored)
    return mean


def shown(root):
    return read_latest("pandas", root, "lyapunov", "exponent")


def test_a_kill_at_each_step_leaves_a_whole_run(root):
    """The bucket, whose steps are the same but ten times slower, gets every fifth."""
    outcomes, stride = [], 5 if "://" in root else 1
    for step in itertools.count(0, stride):
        store = f"{root}{step}"
        writers.publish(store, 1.0)
        writer = processes.Process(target=writers.publish_until_killed, args=(store, 2.0, step))
        writer.start()
        writer.join()
        outcomes.append(whole_run(store))
        try:
            assert shown(store) in ([(value,)] * 2 for value in (1.0, outcomes[-1]))
        except FAILURES:
            assert "://" in root
        if writer.exitcode == 0:
            break
        assert writer.exitcode == -signal.SIGKILL
        if step % 4 == 1:  # a night that publishes nothing brings `latest/` up to date
            with open_run(Store(Location.of(store)), "night", "lyapunov"):
                assert shown(store) == [(outcomes[-1],)] * 2
        if step % 4 == 0:  # the next run is not blocked, and removes what was abandoned
            writers.publish(store, 3.0, keep=1, grace=0)
            files = [e.path for e in Location.of(store).entries(recursive=True) if e.is_file]
            files = [file for file in files if not file.endswith(("README.md", "superseded"))]
            assert (whole_run(store), len(files)) == (3.0, 8)
    assert outcomes == sorted(outcomes)
    assert outcomes.count(1.0) * stride > 8
    assert outcomes.count(2.0) * stride > 3


def test_simultaneous_runs_take_turns(root):
    jobs = ["night", "night", "night", "other"]
    rivals = [
        processes.Process(target=writers.publish, args=(root, float(n), job, None, 0.3))
        for n, job in enumerate(jobs)
    ]
    for rival in rivals:
        rival.start()
    for rival in rivals:
        rival.join()
    assert [rival.exitcode for rival in rivals] == [0] * 4
    held = [t for run in Store(Location.of(root)).runs("night") for t in run.settings["held"]]
    assert len(held) == 6
    assert held == sorted(held)
    sql = "SELECT min(exponent), max(exponent), count(*) FROM lyapunov_history GROUP BY run_id"
    assert sorted(connect(root).sql(sql).fetchall()) == [(n, n, 2) for n in range(4)]


def test_a_silent_machine_loses_its_job_and_cannot_publish(tmp_path):
    folder = Location.of(tmp_path)
    (folder / "far.claim").write(b'{"machine": "another", "pid": 1}')
    taken = threading.Event()

    def take():
        with JobLock(folder, "near"):
            taken.set()

    threading.Thread(target=take, daemon=True).start()
    assert not taken.wait(1)
    os.utime(tmp_path / "far.claim", (0, time.time() - 61))
    assert taken.wait(60)
    with pytest.raises(OrbitError, match="another run took over"):
        JobLock(folder, "far").confirm()


def test_keep_prunes_only_its_own_job(root):
    writers.publish(root, 0.0, "other")
    for value in (1.0, 2.0, 3.0):
        writers.publish(root, value, keep=2, grace=0)
    sql = "SELECT job, mean FROM lyapunov_classes_history ORDER BY mean"
    assert connect(root).sql(sql).fetchall() == [("other", 0), ("night", 2), ("night", 3)]
    assert len((Location.of(root) / "lyapunov/job=night").entries()) == 2


def test_a_write_that_does_not_fit_leaves_earlier_runs_whole(tmp_path):
    writers.publish(tmp_path, 1.0)
    store, limits = Store(Location.of(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    rows = pa.table({"path": [os.urandom(2**20).hex()]})
    with pytest.raises(OSError, match="too large"), open_run(store, "night", "lyapunov") as draft:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**19, limits[1]))
        try:
            draft.write("lyapunov", rows)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert whole_run(tmp_path) == 1.0
    assert [run.state for run in unfinished_runs(store)] == ["failed"]
    assert not list(tmp_path.rglob("*.draft"))


def test_unusable_input_leaves_no_trace_unless_work_was_finished(tmp_path):
    store = Store(Location.of(tmp_path / "new"))
    with pytest.raises(InputError), open_run(store, "night", "fit"):
        raise InputError("too few")
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError), open_run(store, "night", "fit") as draft:
        (shard := draft.work / "blocks" / "0.f64").write(b"points")
        raise InputError("too few")
    assert shard.read() == b"points"
    assert [run.error for run in unfinished_runs(store)] == ["too few"]


def test_older_columns_are_null_and_newer_formats_are_refused(tmp_path):
    writers.publish(tmp_path, 1.0)
    (part,) = tmp_path.glob("lyapunov_classes/*/*/*.parquet")
    write_part(Location.of(part), pa.table({"count": [2]}))
    store = connect(tmp_path)
    assert store.sql("SELECT count, mean FROM lyapunov_classes").fetchall() == [(2, None)]
    assert store.sql("SELECT error FROM points").fetchall() == []
    (part,) = tmp_path.glob("runs/*/*/*.parquet")
    write_part(Location.of(part), pa.table({"format_version": [2]}))
    with pytest.raises(InputError, match="Upgrade orbitlib"):
        connect(tmp_path)


def test_a_table_that_only_its_kind_declares_is_queried_and_pruned(tmp_path):
    for value in (1, 2):
        with open_run(Store(Location.of(tmp_path)), "own", "own", keep=1, grace=0) as draft:
            draft.write("squares", pa.table({"square": [value]}))
            draft.publish(rows=1, settings="{}")
    with connect(tmp_path) as store:
        assert store.sql("SELECT square, job FROM squares_history").fetchall() == [(2, "own")]
    assert len(list(tmp_path.glob("squares/*/*"))) == 1


def test_small_losses_add_up_for_a_week_and_spare_a_run_for_as_long(tmp_path, monkeypatch):
    store, start = Store(Location.of(tmp_path)), datetime.now(UTC)

    def night(day, images, limit=0.1):
        monkeypatch.setattr(JobLock, "now", lambda lock: start + timedelta(days=day))
        with open_run(store, "night", "lyapunov", keep=1, grace=0) as draft:
            if draft.earlier:
                count = InputCount(draft.earlier[-1].rows, images)
                job = LyapunovJob(images="in", out=tmp_path, max_vanished=limit)
                draft.missing = job.check_vanished(draft, {"image": count})
            draft.publish(rows=images, settings="{}")
        return [run.rows for run in store.runs()]

    assert [night(0, 100), night(1, 96), night(2, 92)] == [[100], [96], [96, 92]]
    with pytest.raises(OrbitError, match="12 of the 100 images"):
        night(3, 88)
    assert night(3, 88, limit=0.2) == [96, 92, 88]
    assert night(4, 88) == [96, 92, 88]
    assert [night(9.5, 88), night(10.5, 88)] == [[92, 88], [88]]
