"""Reading and listing take several steps, and another run can act between any two."""

import contextlib
import threading

import pytest

from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.locks import JobLock, read_claims
from orbitlib.store.publishing import open_run, unfinished_runs
from tests.store import writers


@pytest.fixture
def store(bucket):
    return Store(Location.of(f"{bucket}/store"))


@pytest.fixture
def meanwhile(monkeypatch):
    """Act once on the next file with this suffix, after it is opened and before it is read."""

    def arrange(suffix, act, within=""):
        pending, really_open = [act], Location.open

        def interrupted(location):
            file = really_open(location)
            if pending and location.suffix == suffix and within in location.path:
                pending.pop()(location)
            return file

        monkeypatch.setattr(Location, "open", interrupted)

    return arrange


def test_a_claim_that_is_withdrawn_is_no_rival(store, meanwhile):
    for run_id in ("first", "second"):
        (store.root / f"{run_id}.claim").write(b'{"machine": "another", "pid": 1}')
    meanwhile(".claim", Location.remove)
    assert [claim.run_id for claim in read_claims(store.root)] == ["second"]


def test_a_run_that_is_pruned_is_not_listed(store, meanwhile):
    for job in ("first", "second"):
        writers.publish(store.root, 1.0, job)
    meanwhile(".parquet", Location.remove, within="job=first")
    assert [run.job for run in store.runs()] == ["second"]


def test_a_note_that_grows_is_read_whole_and_one_that_goes_is_skipped(store, meanwhile):
    with open_run(store, "night", "fit") as draft:
        meanwhile(".json", lambda _: draft.record("the disk is full"))
        assert [run.error for run in unfinished_runs(store)] == ["the disk is full"]
        meanwhile(".json", Location.remove)
        assert unfinished_runs(store) == []


def test_a_file_that_stays_unreadable_is_an_error_and_not_an_absence(tmp_path):
    with pytest.raises(OSError, match="directory"):
        Location.of(tmp_path).read_if_present()


@pytest.fixture
def flickering(tmp_path):
    """A folder that is made and removed without pause, as runs do with their lock's."""
    folder, done = tmp_path / "lock", threading.Event()

    def flicker():
        while not done.is_set():
            with contextlib.suppress(OSError):
                folder.mkdir(exist_ok=True)
                folder.rmdir()

    thread = threading.Thread(target=flicker)
    thread.start()
    yield Location.of(folder)
    done.set()
    thread.join()


def test_a_folder_that_comes_and_goes_is_empty(flickering):
    assert not any(flickering.entries() for _ in range(5000))


def test_a_lock_whose_folder_comes_and_goes_is_taken(flickering):
    for number in range(200):
        with JobLock(flickering, f"r{number}"):
            assert [claim.run_id for claim in read_claims(flickering)] == [f"r{number}"]
