"""A job as a whole: which jobs file it belongs to, whether it can be written, and its removal."""

from __future__ import annotations

import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from orbitlib.errors import InputError
from orbitlib.files.locations import Location, denials
from orbitlib.store.latest import update_latest
from orbitlib.store.layout import Snapshot, Store
from orbitlib.store.locks import JobLock
from orbitlib.store.notes import forget_notes
from orbitlib.store.upkeep import clear_work, remove_if_empty, tables_of

_REMEDY = "Change its permissions, or --out."


def check_owner(store: Store, job: str, jobs_file: str) -> bool:
    """Whether the job has an owner. Raises if that is another jobs file."""
    note = store.about(job) / "owner"
    owner = (note.read_if_present() or b"").decode(errors="replace").strip()
    if owner and owner != jobs_file.strip():
        raise InputError(
            f'Job "{job}" in {store.root} belongs to the jobs file "{owner}", and this is '
            f'"{jobs_file}". Give the job another name or another out. To take it over with its '
            f"runs, as after renaming the file, delete {note}; `orbit forget` removes the runs too."
        )
    return bool(owner)


def claim(store: Store, job: str, jobs_file: str) -> None:
    """A job that has no owner goes to the first jobs file that runs it. The caller holds it."""
    if not check_owner(store, job, jobs_file):
        (store.about(job) / "owner").write(jobs_file.encode())


def check_folders(store: Store, job: str) -> None:
    """Of a store on a disk: find now what would stop the job's publishing, hours later."""
    root, tables = store.root, tables_of([])
    shown = [root / "latest" / table for table in tables]
    folders = [root, *(store.job_folder(table, job) for table in tables), *shown]
    folders += [folder / f"job={job}" for folder in shown]
    folders += [store.work(job), store.about(job), root / "_index" / job, root / "_checked"]
    for path in (Path(folder.path) for folder in folders):
        # A missing folder is made in the nearest one that exists. Another run may just remove that.
        nearest = next(each for each in (path, *path.parents) if os.path.lexists(each))
        if not os.access(f"{nearest}/", os.W_OK | os.X_OK) and os.path.lexists(nearest):
            raise InputError(f"{root}: {nearest} is not a folder that can be written. {_REMEDY}")


def check_bucket(store: Store) -> None:
    """A bucket tells only when it is tried. It may allow writing, but not copying or deleting."""
    probe = store.root / "latest" / f".probe-{secrets.token_hex(3)}"
    try:
        with denials():
            probe.write(b"")
            probe.move_to(moved := store.root / "runs" / probe.name)
            moved.remove()
    except PermissionError as error:
        raise InputError(f"{store.root} cannot be written ({error.strerror}). {_REMEDY}") from None


def names(store: Store) -> list[str]:
    """The jobs that have a run, finished or not, or something left to forget."""
    folders = (store.root / name for name in ("runs", "_jobs", "_work"))
    found = (
        entry for folder in folders for entry in folder.entries(recursive=True) if entry.is_file
    )
    below = (entry.path.removeprefix(store.root.path).strip("/").split("/") for entry in found)
    return sorted({path[1].removeprefix("job=") for path in below if path[2:]})


def forget(store: Store, job: str) -> None:
    """Remove all that the store has of a job. One that is cut off is finished by another call."""
    with JobLock(lock := store.work(job) / "lock", f"forget-{secrets.token_hex(3)}"):
        snapshot = store.snapshot(job)
        (store.about(job) / "forgetting").write(b"")  # so that `names` has it until all is gone
        update_latest(store, job, Snapshot([], [], {}))
        # The rows go first and the current one last, so no reader meets a run without its tables.
        runs = [*snapshot.runs, *(run for run, _ in snapshot.pruned)]
        earlier = (store.folder("runs", job, r.run_id) for r in runs if r not in snapshot.runs[-1:])
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(Location.remove, earlier))
        for table in tables_of(runs):
            store.job_folder(table, job).remove()
        forget_notes(store, job)
        clear_work(store, job)
        for folder in ("_index", "_damaged", "_jobs"):
            (store.root / folder / job).remove()
    remove_if_empty([lock, lock.parent])
