"""What the nodes of a private Ray have in common, and the start of one beside its head."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from orbitlib.files.scratch import SHORT_PATH, scratch_folder
from tasks.cluster.context import USER_HOME
from tasks.cluster.slurm import Share

STARTS = 3
_STARTING_TIMEOUTS = ("RAY_gcs_server_port_wait_time_s", "RAY_worker_register_timeout_seconds")
_OBJECT_SHARE = 0.15
_LEAST_OBJECT_BYTES = 80 * 2**20
_log = logging.getLogger("orbitlib")


@contextlib.contextmanager
def ray_home() -> Iterator[dict[str, str]]:
    """The variables for a node's processes. Their HOME is also for Ray's temporary files."""
    with scratch_folder() as home, contextlib.ExitStack() as stack:
        # Unless its home holds this file, Ray asks the cloud providers' metadata addresses
        # which of them it runs on, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        if len(str(Path(home).parent)) >= SHORT_PATH:  # a shorter way there, for Ray's sockets
            stack.callback(os.close, descriptor := os.open(home, os.O_RDONLY))
            home = f"/proc/{os.getpid()}/fd/{descriptor}"
        timeouts = {name: os.environ.get(name, "300") for name in _STARTING_TIMEOUTS}
        yield {"HOME": home, USER_HOME: str(Path.home()), **timeouts}


def token_variables(token: str) -> dict[str, str]:
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}


def resources(share: Share) -> dict[str, int]:
    """By the names of Ray's options. Left to itself, Ray takes the whole machine's."""
    counts = {"num_cpus": share.threads, "num_gpus": share.gpus}
    if not share.memory:
        return counts
    objects = min(_OBJECT_SHARE * share.memory, 0.9 * shutil.disk_usage("/dev/shm").free)
    objects = max(int(objects), _LEAST_OBJECT_BYTES)
    return counts | {"object_store_memory": objects, "memory": max(share.memory - objects, 1)}


@contextlib.contextmanager
def worker_node(address: str, share: Share, token: str) -> Iterator[None]:
    """A node of the Ray at that address, from a moment later until the block ends."""
    share.adopt()
    started: list[psutil.Popen] = []
    starting, is_over = threading.Lock(), threading.Event()
    with ray_home() as variables:
        # Ray's usual ports are fixed, so that two jobs on a node would share them.
        free = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
        options = {"address": address, "temp_dir": variables["HOME"], **free, **resources(share)}
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        variables |= token_variables(token) | {"OMP_NUM_THREADS": "1"}
        log = Path(variables["HOME"], "start.log")
        start = functools.partial(
            psutil.Popen,
            command,
            cwd=log.parent,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
        )

        def keep_up() -> None:
            for _ in range(STARTS):
                with starting, log.open("w") as output:
                    if is_over.is_set():
                        return
                    started.append(start(stdout=output, stderr=output))
                started[-1].wait()
                if is_over.wait(5):  # Slurm's signals reach Ray and this task at once
                    return
                said = log.read_text(errors="replace").strip().rpartition("\n")[2]
                _log.warning("Ray ended on node %s: %s", socket.gethostname(), said)

        threading.Thread(target=keep_up, daemon=True).start()
        try:
            yield
        finally:
            with starting:
                is_over.set()
            for process in started:
                _kill_family(process)


def _kill_family(parent: psutil.Process) -> None:
    """Ray's own stop would drain the node first, and leave its workers to notice."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [parent, *parent.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
