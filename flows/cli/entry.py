"""The `orbit` command: its logs, its signals and its exit status."""

from __future__ import annotations

import errno
import gc
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import cast

from flows import step
from orbitlib.errors import CheckFailed, InputError, OrbitError


def run() -> int:
    """The entry point of a process that does nothing else."""
    # Torch, Ray and Prefect make a million objects that live for good. Searching them for cycles
    # would add seconds to their import, and again to the exit.
    gc.set_threshold(100_000)
    cast(io.TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")  # cron's locale may be ASCII
    try:
        return step.as_one(lambda: main(supervised=True))
    finally:
        gc.freeze()


def main(arguments: Sequence[str] | None = None, supervised: bool = False) -> int:
    """Exit status: 0 done, 1 failed, 2 wrong usage or unusable input, 3 done but a check failed,
    128 + n after signal n.

    If `supervised`, or if they have a deadline, jobs run in a process of their own.
    """
    # Under srun, most tasks never get here, and need none of this in their memory.
    from flows.cli import commands
    from flows.cli.arguments import build_parser
    from flows.console import log_to_stderr

    # Prefect's server gets its full log; a terminal gets ours, and one line for a failure.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    log_to_stderr()
    stopped_by = signal.SIGINT

    def terminate(number: int, frame: object) -> None:
        nonlocal stopped_by
        stopped_by = signal.SIGTERM  # Ray's C code replaces an exception with one of its own
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGTERM, terminate)
    try:
        commands.is_supervised.set(supervised)
        given = vars(build_parser().parse_args(arguments))
        getattr(commands, given.pop("command"))(**given)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except CheckFailed:  # the verdict has said which
        return 3
    except OrbitError as error:
        return _fail(str(error), 2 if isinstance(error, InputError) else 1)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = "Earlier runs are whole. Free some space, and run again to resume."
        return _fail(f"The disk is full ({error}). {advice}" if full else str(error), 1)
    except KeyboardInterrupt:
        return _fail("Stopped. Run it again to resume.", 128 + stopped_by)
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def _fail(message: str, status: int) -> int:
    from flows.console import printable

    print(f"orbit: {printable(message)}", file=sys.stderr)
    return status
