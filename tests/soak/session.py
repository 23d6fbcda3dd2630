"""Night after night under faults, each held against an undisturbed run of the same inputs."""

import contextlib
import itertools
import multiprocessing
import os
import random
import sys
import threading
import time
from collections import Counter

from orbitlib.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.upkeep import verify
from tests.servers import is_running
from tests.soak import nights

_HANG_SECONDS = 400
_LINGER_SECONDS = 60
_BETWEEN_QUERIES_SECONDS = 1.5

# Each driver is a process of its own, but a forked one need not import torch and Prefect again.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "tests.soak.session",
        "flows.cli",
        "flows.nightly",
        "tasks.lyapunov.stages",
        "tasks.fit.stages",
        "pandas",
    ]
)


def _orbit(log, *words):
    from flows.cli import main

    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.exit(main([str(word) for word in words]))


class Session:
    """`findings` has a line for all that went wrong. `faulty` and `sound` are doors to a bucket."""

    def __init__(self, folder, logs, address, dealer, faulty, sound):
        self.findings, self.counts = [], Counter()
        self._folder, self._logs, self._address, self._dealer = folder, logs, address, dealer
        self._inputs, self._files = (faulty("inputs"), sound("inputs")), {}
        self._written, self._read = (
            dict.fromkeys(nights.TABLES, door("store")) | {"photos": folder / "store"}
            for door in (faulty, sound)
        )
        self._truths, self._current = {}, []

    def run(self, seed):
        chance, edition = random.Random(seed), 0
        with self._querying():
            while self._dealer.left:
                self._night(edition)
                edition = (edition + chance.randrange(1, nights.EDITIONS)) % nights.EDITIONS
        for store in set(self._read.values()):
            for fault in verify(Store(Location.of(store)))[1]:
                self._find(str(fault))

    def _night(self, edition):
        files = nights.inputs(edition, self._folder)
        if edition not in self._truths:
            self._truths[edition] = self._undisturbed(edition, files)
        nights.replace_inputs(self._inputs[1], self._files, files)
        self._files = files
        self._current.append(edition)
        jobs = nights.write_jobs(self._folder / "j.toml", edition, self._inputs[0], self._written)
        unfinished = list(nights.TABLES)
        while unfinished := self._attempt(jobs, unfinished):
            pass
        self.counts["nights"] += 1
        for job, store in self._read.items():
            rows = nights.read_job(store, job)
            self.counts["rows compared"] += sum(map(len, rows.values()))
            if wrong := nights.difference(rows, self._truths[edition][job], job):
                self._find(f"the store differs from the undisturbed one at {wrong}")
        deadline = time.monotonic() + _LINGER_SECONDS
        while (left := list(filter(is_running, self._dealer.workers))) and (
            time.monotonic() < deadline
        ):
            time.sleep(0.1)
        for process in left:
            self._find(f"a worker is left: {process}")
        self._dealer.workers.clear()

    def _undisturbed(self, edition, files):
        """From scratch and on a disk, so that it shares nothing with the store under test."""
        folder = self._folder / f"undisturbed-{edition}"
        nights.replace_inputs(folder / "inputs", {}, files)
        stores = dict.fromkeys(nights.TABLES, folder / "store")
        jobs = nights.write_jobs(folder / "j.toml", edition, folder / "inputs", stores)
        driver, log = self._start(jobs, folder.name, "--workers=1")
        driver.join()
        assert driver.exitcode == 0, log.read_text()
        return {job: nights.read_job(store, job) for job, store in stores.items()}

    def _start(self, jobs, name, *flags):
        log = self._logs / f"{name}.log"
        words = ("run", jobs, "--ray-address", self._address, *flags)
        (driver := _processes.Process(target=_orbit, args=(log, *words), daemon=True)).start()
        return driver, log

    def _attempt(self, jobs, only):
        """The jobs that have to be run again. Only some faults are an excuse for that."""
        self.counts["drivers"] += 1
        # Most of the time goes on workers that import torch, so only each third driver has two.
        workers = 1 + (self.counts["drivers"] % 3 == 1)
        flags = [f"--workers={workers}", *(f"--job={job}" for job in only)]
        driver, log = self._start(jobs, f"{self.counts['drivers']:04d}", *flags)
        started = time.monotonic()
        with self._dealer.disturbing(driver):
            driver.join(_HANG_SECONDS)
        output, status, faults = log.read_text(), driver.exitcode, self._dealer.tonight
        log.with_suffix(".faults").write_text("".join(f"{fault}\n" for fault in faults))
        kinds = {kind for kind, *_ in faults}
        if status is None:
            driver.kill()
            driver.join()
            self._find(f"the driver hung; see {log}")
        elif "Traceback" in output:
            self._find(f"a traceback in {log}")
        elif "damaged" in output or "what was lost" in output:
            self._find(f"a claim of damage in {log}")
        elif status and not ("driver" in kinds or (status == 1 and {"400", "unanswered"} & kinds)):
            self._find(f"exit status {status} without cause; see {log}")
        assert faults or not status, output
        print(
            f"{log.name}: {len(faults)} faults, exit status {status} after "
            f"{time.monotonic() - started:.0f} s; {self._dealer.left} faults to go",
            flush=True,
        )
        return [job for job in only if f"\nJob {job}, run " not in output]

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
                    self._find(f"a query of {job} failed: {error!r}")

        (reader := threading.Thread(target=query, daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            reader.join()

    def _query(self, job):
        """It must see one whole night: the last that was finished when it began, or a later one."""
        finished, store = self.counts["nights"], self._read[job]
        if not (finished or Store(Location.of(store)).latest(job)):
            return
        rows = nights.read_job(store, job)
        truths = [self._truths[edition][job] for edition in self._current[max(finished - 1, 0) :]]
        self.counts["queries"] += 1
        if all(wrong := [nights.difference(rows, truth, job) for truth in truths]):
            self._find(f"a query saw no whole night: {wrong}")

    def _find(self, finding):
        self.findings.append(finding)
        print(f"FOUND: {finding}", flush=True)
