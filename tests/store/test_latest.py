"""A reader of `latest/` gets each job's current run, whole and once, or else an error."""

import contextlib
import threading

import pyarrow as pa
import pytest

from orbitlib.files.locations import Location
from orbitlib.store.latest import update_latest
from orbitlib.store.layout import Store
from orbitlib.store.locks import JobLock
from orbitlib.store.parts import read_part, write_part
from orbitlib.store.publishing import open_run
from orbitlib.store.query import connect, run_query
from tests.store import writers
from tests.store.readers import FAILURES, READERS, read_latest


def night(value, job="night"):
    return [(job, "a", value), (job, "b", value)]


def images(reader, root):
    return read_latest(reader, root, "lyapunov", "job", "path", "exponent")


def unchanged_night(root, job="night"):
    with open_run(Store(Location.of(root)), job, "lyapunov"):
        pass


def test_each_reader_gives_the_rows_of_a_query(root):
    for value, job in ((1.0, "night"), (2.0, "night-2"), (3.0, "night")):
        writers.publish(root, value, job)
    tables = {"lyapunov": "exponent", "lyapunov_classes": "mean"}
    for table, column in tables.items():
        sql = f"SELECT job, run_id, {column} FROM {table} ORDER BY ALL"
        wanted = connect(root, sql=sql).sql(sql).fetchall()
        assert {(job, value) for job, _, value in wanted} == {("night", 3), ("night-2", 2)}
        for reader in READERS:
            assert read_latest(reader, root, table, "job", "run_id", column) == wanted


def test_a_disk_holds_no_second_copy_and_an_unchanged_night_writes_nothing(tmp_path):
    def files(pattern):
        return {(f.stat().st_ino, f.stat().st_ctime_ns) for f in tmp_path.glob(pattern)}

    writers.publish(tmp_path, 1.0)
    shown = files("latest/**/*.parquet")
    assert (len(shown), shown) == (4, files("*/job=*/*/*.parquet"))
    unchanged_night(tmp_path)
    assert files("latest/**/*.parquet") == shown
    assert "latest/lyapunov" in (tmp_path / "README.md").read_text()
    (tmp_path / "README.md").write_text("Ours.")
    writers.publish(tmp_path, 2.0)
    assert (tmp_path / "README.md").read_text() == "Ours."


def test_a_table_that_the_new_run_lacks_goes_and_rewritten_checks_are_shown(root):
    writers.publish(root, 1.0)
    store = Store(Location.of(root))
    for name in ("a", "b"):
        with open_run(store, "night", "lyapunov") as draft:
            run = draft.publish(settings="{}") if name == "a" else draft.earlier[-1]
            file = store.folder("checks", "night", run.run_id) / "part-00000.parquet"
            write_part(file, pa.table({"name": [name]}))
        assert read_latest("pandas", root, "checks", "name") == [(name,)]
    assert not (store.root / "latest/lyapunov").entries(recursive=True)


def test_between_any_two_requests_a_bucket_shows_a_whole_run_or_an_error(faulty_s3, tmp_path):
    """Each state of the bucket, which a kill would leave, is read from a copy."""
    states, turn = [], threading.Lock()

    def look(request):
        if request.method not in ("GET", "HEAD") and "latest/lyapunov/" in request.path:
            with turn:
                entries = (store / "latest/lyapunov").entries(recursive=True)
                state = {e.path: store.at(e.path).read_if_present() for e in entries if e.is_file}
                if state not in states and all(state.values()):
                    states.append(state)

    with faulty_s3.door() as sound, faulty_s3.door(look) as watched:
        writers.publish(store := Location.of(sound("store")), 1.0)
        writers.publish(watched("store"), 2.0)
        assert images("pandas", store) == night(2)
    assert len(states) >= 6
    for number, state in enumerate(states):
        copy = Location.of(tmp_path / str(number))
        for path, content in state.items():
            (copy / path.removeprefix(f"{store.path}/")).write(content)
        for reader in READERS:
            with contextlib.suppress(*FAILURES):
                assert images(reader, copy) in (night(1), night(2))
    assert images("duckdb", tmp_path / "0") == night(1)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_readers_beside_two_busy_jobs_never_see_half_a_run(tmp_path, monkeypatch, can_exchange):
    def nights(job):
        for value in range(8):
            writers.publish(tmp_path, float(value), job, keep=1, grace=0)

    if not can_exchange:
        monkeypatch.setattr("orbitlib.files.locations._RENAME_EXCHANGE", -1)  # refused, as by NFS
    for job in "xy":
        writers.publish(tmp_path, -1.0, job)
    jobs = [threading.Thread(target=nights, args=job) for job in "xy"]
    for thread in jobs:
        thread.start()
    while any(thread.is_alive() for thread in jobs):
        for reader in READERS:
            with contextlib.suppress(*FAILURES, KeyError):
                rows = images(reader, tmp_path)
                assert rows == [r for job, _, value in rows[::2] for r in night(value, job)]
                assert len({job for job, _, _ in rows}) == len(rows) // 2
    assert images("polars", tmp_path) == night(7, "x") + night(7, "y")


def test_any_night_shows_the_idle_jobs_of_an_earlier_release_with_todays_columns(tmp_path):
    store = Store(Location.of(tmp_path))
    for job in ("a-old", "busy", "night"):
        writers.publish(tmp_path, 1.0, job)
    for part in store.parts("lyapunov", store.latest("a-old")):
        write_part(part, read_part(part, ["path", "exponent"]))
    (store.root / "latest").remove()
    with JobLock(store.work("busy") / "lock", "theirs"):
        unchanged_night(tmp_path)
        for reader in READERS:
            rows = read_latest(reader, tmp_path, "lyapunov", "job", "margin")
            assert rows == [("a-old", None)] * 2 + [("night", None)] * 2
    unchanged_night(tmp_path)
    assert len(images("duckdb", tmp_path)) == 6


def test_a_lost_file_is_put_back_and_a_damaged_run_is_never_shown_in_part(root):
    def lose(folder):
        entries = (store.root / folder).entries(recursive=True)
        store.root.at(next(entry.path for entry in entries if entry.is_file)).remove()

    store = Store(Location.of(root))
    writers.publish(root, 1.0)
    lose("latest/lyapunov")
    update_latest(store, "night")
    assert images("pandas", root) == night(1)
    lose("latest/lyapunov")
    lose("lyapunov")
    update_latest(store, "night")
    for reader in READERS:
        with pytest.raises(FAILURES):
            images(reader, root)
    writers.publish(root, 2.0)
    assert images("polars", root) == night(2)


def test_a_long_history_costs_a_query_of_the_current_tables_few_requests(tmp_path):
    from benchmarks.bucket import served
    from benchmarks.pipeline.history import write_history

    for runs in (1, 1000):
        write_history(tmp_path / str(runs), runs)
    requests = []
    with served(tmp_path) as bucket:
        for runs in (1, 1000):
            store = Store.existing(bucket.uri(str(runs)))
            rows = pa.concat_tables(run_query(store, "SELECT max(exponent) FROM lyapunov"))
            assert rows[0].to_pylist() == [runs]
            requests.append(bucket.traffic()[0])
    assert requests[1] <= 1.5 * requests[0]


def test_the_note_of_superseded_runs_never_hides_the_current_one(tmp_path):
    store, note = Store(Location.of(tmp_path)), tmp_path / "_jobs/night/superseded"
    for value in (1.0, 2.0):
        writers.publish(tmp_path, value)
    stale = note.read_bytes()
    writers.publish(tmp_path, 3.0)
    runs = store.runs()
    for content in (stale, b"\xff", note.read_bytes()):
        note.write_bytes(content)
        assert store.latest("night") == runs[2]
    store.folder("runs", "night", runs[2].run_id).remove()
    assert store.latest("night") == runs[1]


@pytest.mark.parametrize(
    "sql",
    [
        "SHOW TABLES",
        "describe",
        "FROM information_schema.tables",
        "FROM query_table('ru' || 'ns')",
        'FROM "Lyapunov_Final_Previous"',
    ],
)
def test_a_query_finds_its_views_however_it_names_them(tmp_path, sql):
    for value in (1.0, 2.0):
        writers.publish(tmp_path, value)
    found = sum(map(len, run_query(Store.existing(tmp_path), sql)))
    assert found == len(connect(tmp_path).sql(sql).fetchall()) > 1
