"""The tasks of an `srun` step, as one command.

Task 0 runs the command. The others connect to it, lend it their shares as nodes of its Ray, and end
when it does. They find it by an invitation, which holds its port and a fresh token: a file in the
user's home that only the user can read. A task with another command, or no invitation, runs alone.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import logging
import os
import resource
import secrets
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tasks.cluster import slurm
from tasks.cluster.slurm import Head, Share

ARRIVAL_SECONDS = 60
_ANSWER_SECONDS = 5
_ADVICE = "If the nodes do not share a home, set ORBIT_SLURM_DIR to a folder that they do share."
_leader: _Leader | None = None
_log = logging.getLogger("orbitlib")


def as_one(command: Callable[[], int]) -> int:
    """Run the command once for all the tasks of this step, and return this one's exit status."""
    global _leader
    if not slurm.is_on_node():
        return command()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    rank, status = int(os.environ.get("SLURM_PROCID", 0)), 1
    try:
        if rank and (ending := _follow(rank)) is not None:
            # A script that runs this in every task must go the same way in each. But srun takes
            # the highest status, and may kill task 0 when another fails.
            return 0 if _is_the_task() else ending
        _leader = _Leader(0 if rank else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) - 1)
        try:
            _leader.gather()
            status = command()
        finally:
            _leader.dismiss(status)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


def call_nodes(address: str | None) -> None:
    """Have the other tasks join the Ray at this address, or with None leave the one they are in."""
    if _leader:
        _leader.call_nodes(address)


def _is_the_task() -> bool:
    """And not a command of a script or a shell that Slurm started."""
    return os.environ.get("SLURM_TASK_PID") == str(os.getpid())


def _is_typed() -> bool:
    """In the shell of `srun --pty`, whose other tasks have no terminal, and so have ended."""
    with contextlib.suppress(OSError), Path("/dev/tty").open():
        return not _is_the_task()
    return False


def _invitation_file() -> Path:
    names = ("CLUSTER_NAME", "JOB_ID", "RESTART_COUNT", "STEP_ID")
    step = "-".join(os.environ.get(f"SLURM_{name}", "0") for name in names)
    return Path(os.environ.get("ORBIT_SLURM_DIR") or Path.home(), f".orbit-{step}")


def _command() -> list[str]:
    return [str(Path.cwd()), *sys.argv[1:]]


def _send(link: socket.socket, message: object) -> None:
    with contextlib.suppress(OSError):  # Ray and Slurm both tell of a node that is lost
        link.sendall(f"{json.dumps(message)}\n".encode())


class _Leader:
    """Task 0, which expects so many `others`. One that comes late is a node all the same, unless
    its place has one."""

    def __init__(self, others: int) -> None:
        self._absent, self._token = set(range(1, others + 1)), secrets.token_hex(32)
        self._links: list[socket.socket] = []
        self._early: dict[socket.socket, Share] | None = {}
        self._nodes: dict[socket.socket, Share] = {}
        self._address: str | None = None
        self._file: Path | None = None
        self._changing, self._complete = threading.Lock(), threading.Event()

    def gather(self) -> None:
        """Wait for the others, and make one node of all the tasks in each place."""
        is_invited = self._absent and self._invite()
        if is_invited and not _is_typed() and not self._complete.wait(ARRIVAL_SECONDS):
            _log.warning(
                "Going on without %d of the step's tasks, which did not run this within %d s. %s",
                *(len(self._absent), ARRIVAL_SECONDS, _ADVICE),
            )
        own = Share.own()
        with self._changing:
            early, self._early = self._early or {}, None
            places = {own.place: [own]}
            lenders = {share.place: link for link, share in early.items()}
            for share in early.values():
                places.setdefault(share.place, []).append(share)
            own = slurm.pooled(places.pop(own.place))
            self._nodes = {lenders[place]: slurm.pooled(places[place]) for place in places}
            # Of this node's addresses, the others are known to reach the one that they have used.
            ips = (link.getsockname()[0] for link in self._nodes)
            ip = next((ip for ip in ips if not ip.startswith("127.")), None)
            is_open = bool(self._nodes or (is_invited and self._absent))
            Head(own, self._token, 1 + len(self._nodes), is_open, ip).export()
        own.adopt()

    def _invite(self) -> bool:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # each task takes one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        listener, file = socket.create_server(("", 0), backlog=4096), _invitation_file()
        invitation = {
            "hosts": [socket.gethostname(), os.environ["SLURMD_NODENAME"]],
            "port": listener.getsockname()[1],
            "token": self._token,
            "command": _command(),
        }
        try:
            with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
                json.dump(invitation, draft)
            self._file = Path(draft.name).replace(file)
        except OSError as error:
            _log.warning("%s cannot be written (%s). %s", file.parent, error.strerror, _ADVICE)
            listener.close()
            return False
        threading.Thread(target=self._admit_all, args=(listener,), daemon=True).start()
        return True

    def _admit_all(self, listener: socket.socket) -> None:
        with listener:
            while self._absent:
                # Whatever else connects, such as a port scanner, is dropped.
                with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
                    self._admit(listener.accept()[0])
        self._withdraw()
        self._complete.set()

    def _admit(self, link: socket.socket) -> None:
        link.settimeout(_ANSWER_SECONDS)
        token, rank, fields = json.loads(link.makefile("rb").readline(2**16))
        if not hmac.compare_digest(token, self._token):
            return
        with self._changing:
            self._absent.discard(rank)
            if not fields:  # it has another command
                return
            self._links.append(link)
            share = Share(**fields)
            if self._early is not None:
                self._early[link] = share
            elif share.place not in {each.place for each in (Share.own(), *self._nodes.values())}:
                self._nodes[link] = share = slurm.pooled([share])
                _send(link, {"address": self._address, "share": asdict(share)})

    def _withdraw(self) -> None:
        if self._file:
            self._file.unlink(missing_ok=True)

    def call_nodes(self, address: str | None) -> None:
        with self._changing:
            self._address = address
            for link, share in self._nodes.items():
                _send(link, {"address": address, "share": asdict(share)})

    def dismiss(self, status: int) -> None:
        """Wait until they have cleared up, since srun may kill them once this task has failed."""
        self._withdraw()
        for link in self._links:
            _send(link, {"status": status})
        limit = time.monotonic() + _ANSWER_SECONDS
        for link in self._links:
            with contextlib.suppress(OSError), link:
                link.settimeout(max(limit - time.monotonic(), 0))
                link.recv(1)


def _follow(rank: int) -> int | None:
    """Serve task 0, and return its exit status. None if this task must run by itself."""
    try:
        invitation = _await_invitation()
        link = _connect(invitation["hosts"], invitation["port"])
    except OSError as error:
        _log.warning("Task %d runs by itself, since it did not find task 0. %s", rank, error)
        return None
    token, has_same_command = invitation["token"], invitation["command"] == _command()
    with link, contextlib.ExitStack() as node, contextlib.suppress(OSError):
        _send(link, [token, rank, asdict(Share.own()) if has_same_command else None])
        if not has_same_command:
            return None
        for order in map(json.loads, link.makefile("rb")):
            node.close()
            if "status" in order:
                return int(order["status"])
            if order["address"]:
                from tasks.cluster.nodes import worker_node

                node.enter_context(worker_node(order["address"], Share(**order["share"]), token))
    return 1


def _await_invitation() -> dict[str, Any]:
    file, limit = _invitation_file(), time.monotonic() + ARRIVAL_SECONDS
    # NFS remembers that a name was missing, but lists a folder anew.
    while file not in file.parent.iterdir() or file.stat().st_uid != os.getuid():
        if time.monotonic() > limit:
            raise TimeoutError(f"It wrote no {file} in {ARRIVAL_SECONDS} s. {_ADVICE}")
        time.sleep(0.25)
    return dict(json.loads(file.read_text()))


def _connect(hosts: list[str], port: int) -> socket.socket:
    """The link breaks about a minute after task 0's node falls silent."""
    for host in hosts:
        with contextlib.suppress(OSError):
            link = socket.create_connection((host, port), 2 * _ANSWER_SECONDS)
            link.settimeout(None)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
                link.setsockopt(socket.IPPROTO_TCP, option, 8)
            return link
    raise ConnectionError(f"Port {port} of {hosts[0]} does not answer. Check the nodes' firewall.")
