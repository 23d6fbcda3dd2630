"""Work for Ray's workers, which notes each attempt in a folder."""

import ctypes
import errno
import os
import signal
import time
import uuid
from collections import namedtuple
from pathlib import Path

import ray

from tasks.cluster import worker

Use = namedtuple("Use", "node pid gpu waited")
_PR_SET_PDEATHSIG = 1


def attempts(folder, item):
    return len(list(Path(folder).glob(f"{item}.*")))


def square(items, context, folder):
    """Some names stand for items that misbehave."""
    for item in items:
        Path(folder, f"{item}.{uuid.uuid4().hex}").touch()
        if item == "fatal":
            os._exit(1)
        if item == "stuck":
            time.sleep(3600)
        if item == "frozen" and attempts(folder, item) == 1:
            freeze(folder)
        for _ in range(80 if item == "long" else 0):
            time.sleep(0.1)
            context.alive()
        if item == "flaky" and attempts(folder, item) == 1:
            raise OSError(errno.EIO, "the storage hiccuped")
        if item == "full":
            Path("/dev/full").write_text("a part")
    return [item**2 if isinstance(item, int) else None for item in items]


def freeze(folder):
    Path(folder, "pid").write_text(str(os.getpid()))
    os.kill(os.getpid(), signal.SIGSTOP)


def freeze_past_its_node(items, context, folder):
    """The kernel would end it with its raylet: by request, and as a stopped group's orphan."""
    if not attempts(folder, "frozen"):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, 0)
        os.setpgid(0, os.getpgid(os.getppid()))
    return square(items, context, folder)


def frozen_pid(folder):
    file = Path(folder, "pid")
    return file.exists() and file.read_text()


def freeze_on_leaving(shards, context, folder):
    yield from shards
    freeze(folder)


def meet(items, context, folder, workers):
    """Wait until that many workers are at work together, and say what this one was given."""
    waited = attempts(folder, "worker") < workers
    Path(folder, f"worker.{os.getpid()}").touch()
    while attempts(folder, "worker") < workers:
        time.sleep(0.02)
    node = ray.get_runtime_context().get_node_id()
    return [Use(node, os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES"), waited)] * len(items)


def bind_to_another_gpu(items, context, folder, workers):
    """Leave that many workers for which any GPU that Ray offers is the wrong one."""
    uses = meet(items, context, folder, workers)
    worker._first_gpus[:] = ["another"]
    return uses


def use_torch(items, context):
    return [str(context.torch_device())] * len(items)


def fault_on(items, context, folder, bad_gpus):
    """Those GPUs fault at every shard, as torch reports it. The others wait for three faults."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES") if context.device == "cuda" else None
    if gpu in bad_gpus:
        import torch

        Path(folder, f"fault.{os.getpid()}").touch()
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")
    while attempts(folder, "fault") < 3:
        time.sleep(0.02)
    time.sleep(0.2)
    return [(gpu, context.follows_gpu_fault)] * len(items)
