"""What Slurm has given to this process: its CPUs, GPUs, memory and time.

Many sites enforce none of these, so they are asked of Slurm and not of the kernel. Every task of a
step imports this, and most of them nothing heavier.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import re
import subprocess
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import psutil

_HEAD = "SLURM_ORBIT_HEAD"
"""Named like Slurm's own variables, so that it is left out with them from another job."""
_MEGABYTE = 2**20
_ASKING_SECONDS = 10
_TOTALS = (
    r" (?:Alloc)?TRES=cpu=(?P<cpus>\d+),mem=(?P<memory>[\d.]+)(?P<unit>[MGTP]),node=(?P<nodes>\d+)"
)


def is_on_node() -> bool:
    """False in the shell of `salloc`, which stays on the login node."""
    return {"SLURM_JOB_ID", "SLURMD_NODENAME", "SLURM_CPUS_ON_NODE"} <= os.environ.keys()


def lacks_srun() -> bool:
    """Whether this process is in a job, but outside any step, and the job has other machines."""
    if "SLURM_JOB_ID" not in os.environ or "SLURM_STEP_ID" in os.environ:
        return False
    return not is_on_node() or os.environ.get("SLURM_JOB_NUM_NODES", "1") != "1"


@dataclass(frozen=True)
class Share:
    """The `part` of what a step has on a node that falls to one task, or to several together.

    It may keep `cpus` busy, and runs on the `cores` to which it is pinned. Tasks of one `place`
    have the same node and the same GPUs. `memory` is in bytes, if it is known.
    """

    place: str
    part: float
    cpus: float
    cores: list[int]
    gpus: int
    memory: int | None = None

    @classmethod
    def own(cls) -> Share:
        part = 1 / len(os.environ.get("SLURM_GTIDS", "0").split(","))
        gpus = re.findall(r"[^,]*\d[^,]*", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        return cls(
            place=f"{os.environ['SLURMD_NODENAME']} {os.environ.get('SLURM_STEP_GPUS', '')}",
            part=part,
            cpus=part * int(os.environ["SLURM_CPUS_ON_NODE"]),
            cores=sorted(os.sched_getaffinity(0)),
            gpus=len(gpus),
        )

    @property
    def threads(self) -> int:
        return max(1, min(math.floor(self.cpus + 1e-6), len(self.cores)))

    def adopt(self) -> None:
        """Keep this process, and those that it starts, within the share."""
        with contextlib.suppress(OSError):  # a site may confine each task to its own cores
            os.sched_setaffinity(0, self.cores)
        # Slurm leaves this unset for a job without GPUs, which then sees other jobs' GPUs.
        os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
        os.environ.setdefault("OMP_NUM_THREADS", str(self.threads))
        if self.memory:  # DuckDB reads it
            os.environ.setdefault("SLURM_MEM_PER_NODE", str(self.memory // _MEGABYTE))


def pooled(shares: Sequence[Share]) -> Share:
    """The shares of one place as one, with its memory."""
    part, cpus = sum(each.part for each in shares), sum(each.cpus for each in shares)
    cores = sorted({core for each in shares for core in each.cores})
    per_cpu, per_node = _memory()
    memory = min(per_cpu * cpus, per_node * part)
    known = int(memory) if memory < math.inf else None
    return replace(shares[0], part=part, cpus=cpus, cores=cores, memory=known)


@dataclass(frozen=True)
class Head:
    """How a driver starts Ray in an allocation. It waits for `nodes`, its own included.

    If it `is_open`, other tasks may join, and they reach this one at `ip`, if that is known.
    """

    share: Share
    token: str | None = None
    nodes: int = 1
    is_open: bool = False
    ip: str | None = None

    def export(self) -> None:
        """For the driver. Unlike a command line, an environment is hidden from other users."""
        os.environ[_HEAD] = json.dumps(asdict(self))

    @classmethod
    def current(cls) -> Head | None:
        if _HEAD not in os.environ:
            return cls(pooled([Share.own()])) if is_on_node() else None
        fields = json.loads(os.environ[_HEAD])
        return cls(**fields | {"share": Share(**fields["share"])})


def end_of_job() -> float:
    """When the time limit ends it, in seconds since 1970. A limit can be raised at any time."""
    if not is_on_node():
        return math.inf
    found = re.search(r" EndTime=(\d+) Deadline=", _job())
    return float(found[1] if found else os.environ.get("SLURM_JOB_END_TIME", "inf"))


@functools.cache
def _memory() -> tuple[float, float]:
    """The bytes for each CPU, and the most on a node. The variables serve where `scontrol` does
    not, as in a container; an `srun` that makes its own allocation may not set them."""
    job, step = _job(), ""
    if number := os.environ.get("SLURM_STEP_ID"):
        step = _show("step", f"{os.environ['SLURM_JOB_ID']}.{number}")
    per_cpu = float(os.environ.get("SLURM_MEM_PER_CPU", 0))
    per_node = float(os.environ.get("SLURM_MEM_PER_NODE", 0))
    per_node = max(map(float, re.findall(r" CPU_IDs=\S+ Mem=(\d+)", job)), default=per_node)
    if found := re.search(_TOTALS, f"{step} {job}"):
        total = float(found["memory"]) * 1024 ** "MGTP".index(found["unit"])
        is_by_node = total > 0.99 * per_node * int(found["nodes"])  # Slurm rounds the total
        per_cpu = 0 if is_by_node else total / int(found["cpus"])
    # To Slurm, no memory means all that the node has.
    whole = min(per_node * _MEGABYTE, psutil.virtual_memory().total)
    return per_cpu * _MEGABYTE or math.inf, whole or math.inf


def _job() -> str:
    """One task of an array has the number of the whole, for which Slurm shows them all."""
    number = os.environ["SLURM_JOB_ID"]
    lines = _show("job", number).splitlines()
    return next((line for line in lines if line.startswith(f"JobId={number} ")), "")


def _show(kind: str, number: str) -> str:
    """Empty if Slurm does not answer."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["scontrol", "--details", "--oneliner", "show", kind, number],
            env=os.environ | {"SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_ASKING_SECONDS,
        ).stdout
    return ""
