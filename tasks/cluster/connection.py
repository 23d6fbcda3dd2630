"""The driver's connection to Ray: a cluster by its address, or else a private Ray.

That is on loopback, unless other tasks of a Slurm step are its nodes. Ray is imported only when
it is needed, which on an unchanged night it is not.
"""

from __future__ import annotations

import contextlib
import logging
import os
import secrets
import signal
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

import orbitlib
import tasks
from orbitlib.errors import OrbitError, first_line
from orbitlib.files.scratch import scratch_folder
from orbitlib.verdict.phrases import many
from tasks.cluster.nodes import STARTS, ray_home, resources, token_variables
from tasks.cluster.progress import supervisor
from tasks.cluster.slurm import Head

_open = contextlib.ExitStack()
_address: str | None = None
_JOINING_SECONDS = 120
_log = logging.getLogger("orbitlib")


@contextlib.contextmanager
def ray_scope() -> Iterator[None]:
    """What `connect` opens lasts until this ends, so that jobs share one Ray."""
    try:
        yield
    finally:
        _disconnect()


def connect(address: str) -> None:
    """Connect, unless that is done. A Ray that the caller started is used as it is."""
    import ray

    global _address
    if ray.is_initialized() and _address in (None, address):
        return
    _disconnect()
    head = Head.current()
    if address == "local":
        _start_private(head)
    else:
        _log.info("Connecting to Ray at %s.", address)
        _open.enter_context(_joined(address))
    _address = address
    supervisor.get()("head", (ray.get_runtime_context().gcs_address, is_private()))
    if head and is_private():
        _await_nodes(head.nodes)
    elif head and head.nodes > 1:
        _log.warning("This step's nodes stay idle. Without a Ray address, they would do the work.")


def _await_nodes(count: int) -> None:
    """The step's other tasks start theirs once they hear of the head."""
    import ray

    limit = time.monotonic() + _JOINING_SECONDS
    while (joined := sum(node["Alive"] for node in ray.nodes())) < count:
        if time.monotonic() > limit:
            _log.warning("Only %d of %d nodes joined Ray in %d s.", joined, count, _JOINING_SECONDS)
            break
        time.sleep(0.25)
    has = ray.cluster_resources()
    memory = (has.get("memory", 0) + has.get("object_store_memory", 0)) / 2**30
    counts = many(joined, "node"), many(int(has["CPU"]), "CPU"), many(int(has.get("GPU", 0)), "GPU")
    _log.info("Slurm gives Ray %s, with %s, %s and %.1f GiB.", *counts, memory)


def _start_private(head: Head | None) -> None:
    """Ray gives a node 30 s to start, which no setting changes, and a busy host can need more."""
    for attempt in range(STARTS):
        _log.info("Starting Ray again." if attempt else "Starting Ray.")
        try:
            return _open.enter_context(_private(head))
        except Exception as error:  # Ray's own is a bare Exception
            cause = first_line(error).partition(". ")[0]
    raise OrbitError(
        f"Ray did not start in {STARTS} tries ({cause}). If this machine is busy, run again later."
    )


def is_private() -> bool:
    return _address == "local"


def _disconnect() -> None:
    global _address
    _address = None
    supervisor.get()("head", None)
    _open.close()


@contextlib.contextmanager
def _private(head: Head | None) -> Iterator[None]:
    import ray
    from ray._private import ray_constants
    from ray._raylet import Config  # type: ignore[attr-defined]

    token = Path.home() / ".ray" / "auth_token"
    if head and head.token:
        os.environ.update(token_variables(head.token))
    elif not {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys():
        os.environ["RAY_AUTH_TOKEN"] = (
            token.read_text().strip() if token.exists() else secrets.token_hex(32)
        )
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    Config.initialize("")  # Ray read the mode when it was imported, and before 2.61 it was off
    is_open = bool(head and head.is_open)
    with ray_home() as private:
        home, options = private["HOME"], dict[str, Any](num_cpus=_cores())
        # With 0, Ray binds 127.0.0.1, on Linux too.
        private["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = str(int(is_open))
        if head:
            private["OMP_NUM_THREADS"] = "1"  # the driver's is for the whole share
            options |= resources(head.share)
            options |= {"_memory": options.pop("memory", None), "_node_ip_address": head.ip}
        before = set(psutil.Process().children(recursive=True))
        was_cluster, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, is_open
        try:
            with _environment(private):
                _init(home, address="local", include_dashboard=False, _temp_dir=home, **options)
            yield
        finally:
            children = set(psutil.Process().children(recursive=True)) - before
            started = [child for child in children if _has_home(child, home)]
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER = was_cluster
            for process in started:  # workers would linger until they noticed
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def _has_home(process: psutil.Process, home: str) -> bool:
    """Whether Ray started it. A worker overwrites its environment with a title."""
    try:
        return process.environ().get("HOME") == home or process.name().startswith("ray::")
    except psutil.Error:
        return False


def _cores() -> int | None:
    """Ray counts a container's CPUs, but not those that a batch scheduler has pinned us to."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return None if allowed == os.cpu_count() else allowed


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray

    advice = "Check --ray-address or RAY_ADDRESS; without either, a private Ray is started."
    target = urlsplit(address if "://" in address else f"//{address}")
    try:
        if target.port:  # Ray would keep trying for minutes
            socket.create_connection((target.hostname, target.port), timeout=15).close()
        # Workers run the driver's own code, whichever release their nodes have installed.
        code = [str(Path(package.__path__[0])) for package in (orbitlib, tasks)]
        passed = {name: os.environ[name] for name in os.environ.keys() & {"TRITON_INTERPRET"}}
        environment = {"py_modules": code, "excludes": ["__pycache__"], "env_vars": passed}
        with scratch_folder() as empty:
            # `ray job submit` has set the workers' environment, and refuses a second one.
            in_job = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
            _init(empty, address=address, runtime_env=None if in_job else environment)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise OrbitError(
            f"Ray at {address} cannot be used ({first_line(error)}). {advice}"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _init(folder: str, **options: Any) -> None:
    """Ray puts the working directory first on its workers' path, where a user's own `tasks.py`
    would hide ours, and takes over SIGTERM, which Prefect needs to tell a cancel from a crash."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        with contextlib.chdir(folder):
            ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)
    except SystemExit:  # from Ray's handler, so the signal is raised again for ours
        signal.signal(signal.SIGTERM, handler)
        signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
