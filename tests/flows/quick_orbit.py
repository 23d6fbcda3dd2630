"""A server that runs `orbit` commands in forks of itself, so that each starts in milliseconds.

A fork is its own worker, and starts no Ray. A line of input lists the commands to run at once, and
the reply lists how each ended. A command with a `kill_at` dies just before that change to a file.
"""

import contextlib
import gc
import json
import os
import signal
import sys
import tempfile
import traceback
from concurrent.futures import Future
from importlib import import_module

import ray

from flows.cli import main
from orbitlib.files.locations import Location
from tasks.cluster.context import Context
from tasks.cluster.workload import Outcome
from tasks.lyapunov import stages
from tasks.runs import ActiveRun

IMPORTED = "\nImported: "
"""A fork ends its log with its modules, which the server then imports for the later ones."""


class Stored(Future):
    """What `ray.put` gives."""

    def __init__(self, value):
        super().__init__()
        self.set_result(value)

    def future(self):
        return self


def work_here(active, workload, items, *_, **__):
    if len(items):
        list(workload.work([items], Context("cpu", 1, 600), *workload.shared))
    return Outcome()


def die_at(step):
    left = iter(range(step, -1, -1))

    def watched(change):
        def changing(*arguments, **options):
            if not next(left):
                os.kill(os.getpid(), signal.SIGKILL)
            return change(*arguments, **options)

        return changing

    for name in ("writing", "move_to", "link_to", "remove"):
        setattr(Location, name, watched(getattr(Location, name)))


def start(log, words, kill_at=None):
    if pid := os.fork():
        return pid
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    if kill_at is not None:
        die_at(kill_at)
    try:
        status = main(words)
        print(IMPORTED, *sys.modules, flush=True)
        os._exit(status)
    except BaseException:
        traceback.print_exc()
        os._exit(99)


def ending(pid, log):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    log.seek(0)
    said, _, modules = log.read().partition(IMPORTED)
    for module in modules.split():
        with contextlib.suppress(ImportError):  # such as the job's own model
            import_module(module)
    return status, said


def serve():
    ActiveRun.run, ray.put, stages.connect = work_here, Stored, lambda address: None
    sys.stdout.reconfigure(line_buffering=True)
    gc.disable()  # a collection in a fork would copy every page
    for line in sys.stdin:
        with contextlib.ExitStack() as stack:
            commands = json.loads(line)
            logs = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in commands]
            pids = [start(log, **command) for log, command in zip(logs, commands, strict=True)]
            print(json.dumps(list(map(ending, pids, logs))))


if __name__ == "__main__":
    serve()
