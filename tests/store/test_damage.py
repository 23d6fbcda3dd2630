"""A query gives every row, or fails with the name of the file at fault."""

import itertools
import json
import threading

import pytest

from flows.cli import main
from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.parts import read_part, write_part
from orbitlib.store.query import connect
from orbitlib.store.schemas import SCHEMAS, conform
from tests.store import writers
from tests.store.readers import read_latest

HARMS = {
    "deleted": Location.remove,
    "truncated": lambda file: file.write(file.read()[:-100]),
    "overwritten": lambda file: file.write(file.read()[:8] + bytes(40) + file.read()[48:]),
}


@pytest.fixture
def orbit(capsys):
    def run(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return run


def count(orbit, root, job):
    """The job's rows, or else the one line that explains exit status 1."""
    sql = f"SELECT count(path) AS n FROM lyapunov WHERE job = '{job}'"
    status, out, err = orbit("query", root, sql, "--format", "json")
    if not status:
        return json.loads(out)[0]["n"]
    assert (status, len(err.splitlines())) == (1, 1), err
    return err


def first_part(root, table, job="night"):
    files = (Location.of(root) / f"{table}/job={job}").entries(recursive=True)
    return Location.of(root).at(next(file.path for file in files if file.is_file))


@pytest.mark.parametrize(
    ("root", "table", "harm"),
    [
        *(("local", "lyapunov", harm) for harm in HARMS),
        ("local", "runs", "truncated"),
        ("s3", "lyapunov", "deleted"),
    ],
    indirect=["root"],
)
def test_a_harmed_part_is_named_and_stops_no_other_job(orbit, root, table, harm):
    for job in ("night", "other"):
        writers.publish(root, 1.0, job)
    HARMS[harm](part := first_part(root, table))
    assert f"{part} is " in str(line := count(orbit, root, "night"))
    assert "job" in line.rpartition(". Run ")[2]
    assert count(orbit, root, "other") == 2
    writers.publish(root, 2.0, "other")
    writers.publish(root, 2.0)
    assert count(orbit, root, "night") == 2


@pytest.mark.parametrize("table", ["lyapunov", "runs"])
def test_a_damaged_run_is_set_aside_once_a_whole_one_follows(tmp_path, table):
    writers.publish(tmp_path, 1.0)
    HARMS["truncated"](first_part(tmp_path, table))
    writers.publish(tmp_path, 2.0)
    assert connect(tmp_path).sql("SELECT exponent FROM lyapunov_history").fetchall() == [(2,)] * 2
    assert read_latest("pandas", tmp_path, "lyapunov", "exponent") == [(2,)] * 2
    assert len(list(tmp_path.glob("_damaged/night/*/*/*.parquet"))) == 4


def test_a_run_whose_list_of_parts_is_null_is_read_from_its_folders(orbit, tmp_path):
    writers.publish(tmp_path, 1.0)
    (file,) = map(Location.of, tmp_path.glob("runs/*/*/*.parquet"))
    write_part(file, conform(read_part(file).drop_columns("parts"), SCHEMAS["runs"]))
    assert count(orbit, tmp_path, "night") == 2


def test_verify_names_every_harmed_file(orbit, tmp_path):
    for job in (*HARMS, "row", "whole"):
        writers.publish(tmp_path, 1.0, job)
    assert orbit("verify", tmp_path)[:2] == (0, f"All 5 runs of {tmp_path} are whole.\n")
    parts = [first_part(tmp_path, "lyapunov", job) for job in HARMS]
    parts.append(first_part(tmp_path, "runs", "row"))
    for part, harm in zip(parts, [*HARMS, "truncated"], strict=True):
        HARMS[harm](part)
    status, out, _ = orbit("verify", tmp_path)
    assert (status, {line.split()[0] for line in out.splitlines()}) == (1, set(map(str, parts)))
    assert orbit("verify", tmp_path, "--job", "whole")[0] == 0


def test_a_reader_keeps_its_run_through_a_prune(root):
    writers.publish(root, 1.0, keep=1)
    reader = connect(root)
    writers.publish(root, 2.0, keep=1)
    sql = "SELECT exponent FROM lyapunov_history"
    assert reader.sql(sql).fetchall() == [(1,)] * 2
    assert connect(root).sql(sql).fetchall() == [(2,)] * 2
    writers.publish(root, 3.0, keep=1, grace=0)
    assert len((Location.of(root) / "lyapunov/job=night").entries()) == 1


def test_queries_in_a_tight_loop_beside_prunes_are_never_short(tmp_path):
    def nights():
        for night in range(30):
            writers.publish(tmp_path, float(night), keep=1)

    writers.publish(tmp_path, -1.0, keep=1)
    (writer := threading.Thread(target=nights)).start()
    counts = []
    while writer.is_alive() or not counts:
        counts += connect(tmp_path).sql("SELECT count(path) FROM lyapunov").fetchall()
    assert set(counts) == {(2,)}
    assert len(Store(Location.of(tmp_path)).runs()) == 1


def test_a_storage_error_at_any_request_shortens_no_query_and_is_no_damage(orbit, faulty_s3):
    countdown, outcomes = itertools.repeat(1), []
    with faulty_s3.door(lambda request: None if next(countdown) else "400") as uri:
        writers.publish(uri("store"), 1.0)
        for place in itertools.count():
            countdown = itertools.count(-place)
            outcomes.append(count(orbit, uri("store"), "night"))
            if next(countdown) <= 0:  # the query made fewer requests than that
                break
    failures = [outcome for outcome in outcomes if outcome != 2]
    assert len(failures) > 5
    assert [line for line in failures if "AWS Error" not in str(line)] == []
