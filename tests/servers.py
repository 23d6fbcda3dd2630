"""Real Ray, Prefect and storage servers, on loopback and without telemetry."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import psutil
import pytest

from benchmarks.loopback import free_port, ray_home

ROOT = Path(__file__).parents[1]
SECRET = "hunter2-token"


def wait_for(condition, seconds=240):
    """The deadline is only there to end a hang."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return found


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def started(*command, **options):
    """A process that is gone afterwards, with all that it started."""
    with psutil.Popen([str(word) for word in command], **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in [process, *process.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()


def _answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


@contextlib.contextmanager
def prefect_server(*flags):
    from prefect.logging.handlers import APILogWorker

    port = free_port()
    address = f"http://127.0.0.1:{port}/api"
    command = ["prefect", "server", "start", "--host", "127.0.0.1", "--port", port, "--no-ui"]
    settings = {"PREFECT_API_URL": address, "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "3"}
    options = {"env": os.environ | settings, "stdout": subprocess.DEVNULL}
    with started(sys.executable, "-m", *command, *flags, **options):
        wait_for(lambda: _answers(f"{address}/health"))
        yield address
        APILogWorker.drain_all(timeout=10)


@contextlib.contextmanager
def s3_server(port):
    command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", port]
    with started(*command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        wait_for(lambda: _answers(f"http://127.0.0.1:{port}"))
        yield


@contextlib.contextmanager
def gcs_server(folder):
    """A function from a path in an emulated bucket of Google's to its URI. A client that is
    anonymous looks for no credentials."""
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host", "127.0.0.1"]
    command += ["--port", port, "--in-memory", "--default-bucket", "lab", "--quiet"]
    options = f"endpoint_override=127.0.0.1:{port}&scheme=http&retry_limit_seconds=10"
    with started(*command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        wait_for(lambda: _answers(f"http://127.0.0.1:{port}"))
        yield lambda path: f"gs://anonymous@lab/{path}?{options}"


@contextlib.contextmanager
def seaweed(program, folder):
    """The address of a SeaweedFS, whose S3 takes the keys in the environment."""
    folder.mkdir()
    command = [program, "server", f"-dir={folder}", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=64"]
    command += ["-s3.port.iceberg=0"]
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
    command += [f"-{name}={port}" for name, port in ports.items()]

    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", ports["s3.port"]))

    with (folder / "log").open("w") as log, started(*command, stdout=log, stderr=log, cwd=folder):
        wait_for(listens)
        yield f"127.0.0.1:{ports['s3.port']}"


@contextlib.contextmanager
def inbox():
    """The Apprise URL of a server on loopback, and the messages that it has received."""
    messages = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"json://me:{SECRET}@127.0.0.1:{server.server_port}/{SECRET}", messages
        server.shutdown()


class Nodes:
    """A Ray cluster whose processes have a home of their own."""

    def __init__(self, home, **head):
        from ray.cluster_utils import Cluster

        self._home, self._cluster = home, Cluster()
        # A node dies with the thread that started it, so one thread starts them all.
        self._starter = ThreadPoolExecutor(1)
        self.head = self.add(include_dashboard=False, temp_dir=home, **head)
        self.second = self.add()
        self.address = self._cluster.address

    def add(self, **options):
        with pytest.MonkeyPatch.context() as environment:
            environment.setenv("HOME", self._home)
            environment.setenv("PYTHONPATH", str(ROOT))
            # Ray would take over SIGTERM, which only the main thread may do.
            environment.setattr("ray._private.utils.set_sigterm_handler", lambda handler: None)
            sizes = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 300 * 2**20}
            return self._starter.submit(self._cluster.add_node, **sizes | options).result()

    def kill(self, node):
        workers = self.workers(node)
        self._cluster.remove_node(node, allow_graceful=False)
        for worker in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()

    def workers(self, *nodes):
        found = []
        for node in nodes or self._cluster.list_all_nodes():
            raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
            found += raylet.children(recursive=True)
        return found

    def busy(self, work, *nodes):
        """The workers that are running this function. Ray shows it in their titles."""
        found = []
        for worker in self.workers(*nodes):
            with contextlib.suppress(psutil.Error):
                found += [worker] * (f"ray::{work}" in " ".join(worker.cmdline()))
        return found

    def close(self):
        for node in reversed(self._cluster.list_all_nodes()[1:]):
            self.kill(node)
        self._cluster.shutdown()
        self._starter.shutdown()


@contextlib.contextmanager
def ray_cluster():
    """Two nodes of one CPU, to which this process is connected."""
    import ray

    with ray_home() as home, pytest.MonkeyPatch.context() as patch:
        # Ray tells of a killed node seconds later, which would be in another command's output.
        patch.setattr("ray._private.worker.print_to_stdstream", lambda *_, **__: None)
        nodes = Nodes(home)
        try:
            ray.init(nodes.address, log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.close()
