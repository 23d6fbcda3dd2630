"""Night after night under faults, each held against an undisturbed run of the same inputs."""

import contextlib
import itertools
import multiprocessing
import os
import random
import shutil
import sys
import threading
import time
from collections import Counter, namedtuple
from pathlib import Path

from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.upkeep import verify
from orbitlib.verdict.night import read_verdicts
from orbitlib.verdict.verdict import Level
from tests.servers import is_running
from tests.soak import bad_nights, nights

_DEADLINE_SECONDS = 400
_TELLING_SECONDS = 20
"""After its deadline, a night may take this long to record and tell that it has failed."""
_LINGER_SECONDS = 60
_MAY_FAIL_A_JOB = {"400", "unanswered", "driver", "head"}
_BETWEEN_QUERIES_SECONDS = 1.5

# Each command is a process of its own, but a forked one need not import Prefect again.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["tests.soak.session", "flows.cli", "flows.scheduling"])

Night = namedtuple("Night", "status log unfinished")


def _orbit(log, variables, *words):
    from flows.cli import main

    os.environ.update(variables)
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.exit(main([str(word) for word in words], supervised=True))


class Session:
    """`findings` has a line for all that went wrong. `faulty` and `sound` are doors to a bucket,
    and `inputs` and `stores` lie behind the sound one. `inbox` gets the messages."""

    def __init__(self, folder, logs, dealer, inbox, faulty, sound):
        self.findings, self.counts = [], Counter()
        self.folder, self._logs, self._dealer, self._inbox = folder, logs, dealer, inbox
        self._faulty_inputs, self.inputs, self.files = faulty("inputs"), sound("inputs"), {}
        self._written, self.stores = (
            dict.fromkeys(nights.TABLES, door("store")) | {"photos": folder / "store"}
            for door in (faulty, sound)
        )
        self._model = shutil.copy(Path(__file__).with_name("network.py"), folder)
        self._truths, self._current = {}, []

    def run(self, seed):
        chance, edition = random.Random(seed), 0
        with self._querying():
            while self._dealer.left:
                self._night(edition)
                edition = (edition + chance.randrange(1, nights.EDITIONS)) % nights.EDITIONS
        for store in set(self.stores.values()):
            for fault in verify(Store(Location.of(store)))[1]:
                self.find(str(fault))

    def _night(self, edition):
        files = nights.inputs(edition, self.folder)
        if edition not in self._truths:
            self._truths[edition] = self._undisturbed(edition, files)
        nights.replace_inputs(self.inputs, self.files, files)
        self.files = files
        self._current.append(edition)
        jobs = nights.write_jobs(
            self.folder / "j.toml", edition, self._faulty_inputs, self._written, self._model
        )
        unfinished = list(nights.TABLES)
        while unfinished := self.run_jobs(jobs, unfinished).unfinished:
            pass
        self.counts["nights"] += 1
        for job, store in self.stores.items():
            rows = nights.read_job(store, job)
            self.counts["rows compared"] += sum(map(len, rows.values()))
            if wrong := nights.difference(rows, self._truths[edition][job], job):
                self.find(f"the store differs from the undisturbed one at {wrong}")
            shown = {table: nights.read_shown(store, job, table) for table in rows}
            if wrong := nights.difference(shown, rows, job):
                self.find(f"latest/ differs from the store at {wrong}")
        for fault in self._dealer.staged():
            print(f"Staging: {fault}", flush=True)
            bad_nights.stage(self, fault, jobs)
            if fault == "folder":
                self.run_jobs(jobs, ["photos"], is_disturbed=False)
                if Store(Location.of(self.stores["photos"])).latest("photos").computed:
                    self.find("restored images were computed again")
        deadline = time.monotonic() + _LINGER_SECONDS
        while (left := list(filter(is_running, self._dealer.workers))) and (
            time.monotonic() < deadline
        ):
            time.sleep(0.1)
        for process in left:
            self.find(f"a worker is left: {process}")
        self._dealer.workers.clear()

    def _undisturbed(self, edition, files):
        """From scratch and on a disk, so that it shares nothing with the store under test."""
        folder = self.folder / f"undisturbed-{edition}"
        nights.replace_inputs(folder / "inputs", {}, files)
        stores = dict.fromkeys(nights.TABLES, folder / "store")
        jobs = nights.write_jobs(folder / "j.toml", edition, folder / "inputs", stores, self._model)
        command, log = self.start("run", jobs, "--workers=1")
        command.join()
        assert command.exitcode == 0, log.read_text()
        return {job: nights.read_job(store, job) for job, store in stores.items()}

    def start(self, *words):
        self.counts["commands"] += 1
        log = self._logs / f"{self.counts['commands']:04d}.log"
        variables = {"RAY_ADDRESS": self._dealer.nodes.address, "ORBIT_NOTIFY": self._inbox[0]}
        (command := _processes.Process(target=_orbit, args=(log, variables, *words))).start()
        return command, log

    def verdict(self, job):
        (verdict,) = read_verdicts(Store(Location.of(self.stores[job])), job)
        return verdict

    def run_jobs(self, jobs, only, *flags, is_disturbed=True, deadline=_DEADLINE_SECONDS):
        """Only some faults are an excuse for a job that does not finish, and none for silence."""
        # Most of the time goes on workers that import torch, so only each third run has two.
        flags += (f"--workers={1 + (self.counts['commands'] % 3 == 0)}", f"--deadline={deadline}")
        self._inbox[1].clear()
        started = time.monotonic()
        command, log = self.start("run", jobs, *flags, *(f"--job={job}" for job in only))
        with self._dealer.disturbing(command) if is_disturbed else contextlib.nullcontext():
            command.join(deadline + _TELLING_SECONDS)
            status, seconds = command.exitcode, time.monotonic() - started
            command.kill()
            command.join()
        output, faults = log.read_text(), self._dealer.tonight if is_disturbed else []
        log.with_suffix(".faults").write_text("".join(f"{fault}\n" for fault in faults))
        kinds = {kind for kind, *_ in faults}
        unfinished = [job for job in only if f"\nJob {job}, run " not in output]
        is_excused = "supervisor" in kinds or (status == 1 and kinds & _MAY_FAIL_A_JOB)
        if status is None:
            self.find(f"a night outlived its deadline; see {log}")
        elif "Traceback" in output:
            self.find(f"a traceback in {log}")
        elif "damaged" in output or "what was lost" in output:
            self.find(f"a claim of damage in {log}")
        elif is_disturbed and ("deadline of" in output or (status and not is_excused)):
            self.find(f"exit status {status} without cause; see {log}")
        elif "supervisor" not in kinds:
            self._check_verdicts(only, unfinished, status, kinds, log)
        assert faults or not status or not is_disturbed, output
        print(
            f"{log.name}: {len(faults)} faults, exit status {status} after {seconds:.0f} s; "
            f"{self._dealer.left} faults to go",
            flush=True,
        )
        return Night(status, log, unfinished)

    def _check_verdicts(self, jobs, unfinished, status, kinds, log):
        """The exit status, the messages and the store must all tell which jobs have failed."""
        self.counts["verdicts checked"] += len(jobs)
        self.counts["bad nights"] += bool(unfinished)
        told = {message["title"] for message in self._inbox[1]}
        if unfinished and not status:
            self.find(f"a bad night exited 0; see {log}")
        for job in jobs:
            if job in unfinished and f"{job}: Failed" not in told:
                self.find(f"no message told that {job} failed; see {log}")
            # The record itself can be lost to the storage, or to a driver's death.
            is_certain = not (status and kinds & _MAY_FAIL_A_JOB - {"head"})
            if is_certain and (self.verdict(job).level is Level.FAILED) != (job in unfinished):
                self.find(f"the store's verdict is {self.verdict(job)}; see {log}")

    @contextlib.contextmanager
    def _querying(self):
        over = threading.Event()

        def query():
            for job in itertools.cycle(nights.TABLES):
                if over.wait(_BETWEEN_QUERIES_SECONDS):
                    return
                try:
                    self._query(job)
                except Exception as error:
                    self.find(f"a query of {job} failed: {error!r}")

        (reader := threading.Thread(target=query, daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            reader.join()

    def _query(self, job):
        """It must see one whole night: the last that was finished when it began, or a later one."""
        finished, store = self.counts["nights"], self.stores[job]
        if not (finished or Store(Location.of(store)).latest(job)):
            return
        rows = nights.read_job(store, job)
        truths = [self._truths[edition][job] for edition in self._current[max(finished - 1, 0) :]]
        self.counts["queries"] += 1
        if all(wrong := [nights.difference(rows, truth, job) for truth in truths]):
            self.find(f"a query saw no whole night: {wrong}")
        for table in rows:
            # While a job publishes, a plain reader may fail, or on a disk miss the job.
            with contextlib.suppress(OSError, ValueError):
                shown = nights.read_shown(store, job, table)
                self.counts["reads of latest/"] += 1
                editions = self._current[max(finished - 1, 0) :]
                wrong = [nights.difference(shown, self._truths[e][job][table]) for e in editions]
                if all(wrong) and (shown or (finished and "://" in str(store))):
                    self.find(f"latest/{table} showed no whole night of {job}: {wrong}")

    def find(self, finding):
        self.findings.append(finding)
        print(f"FOUND: {finding}", flush=True)
