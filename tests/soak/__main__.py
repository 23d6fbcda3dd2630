"""Run every kind of job under seeded faults, on real Ray, Prefect and S3 servers on loopback."""

import argparse
import contextlib
import os
import secrets
import shutil
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.bucket import KEYS
from benchmarks.loopback import QUIET, ray_home

# By default Ray takes about twenty seconds to give a node up.
_QUICK_TO_MISS = {"health_check_initial_delay_ms": 1000, "health_check_period_ms": 500}


def soak(seed, faults, logs, weed):
    """Returns what went wrong."""
    with contextlib.ExitStack() as stack:
        home = stack.enter_context(ray_home())
        # Before Ray, Prefect or an S3 client is imported: the user's own servers are out of reach.
        for name in [name for name in os.environ if name.startswith(("RAY_", "PREFECT_", "AWS_"))]:
            del os.environ[name]
        os.environ.update(QUIET | KEYS, PREFECT_HOME=home, TMPDIR=home, OMP_NUM_THREADS="1")
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        # Ray's workers would yield to every other process. `orbit` quietens Prefect before it
        # imports it, but here the fork server has imported it already.
        os.environ.update(
            RAY_worker_niceness="0", PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="CRITICAL"
        )
        os.environ.update(PREFECT_RUNNER_POLL_FREQUENCY="1")
        Path(home, "ray").mkdir()
        from tests.faulty_s3 import FaultyS3
        from tests.servers import Nodes, inbox, prefect_server, seaweed
        from tests.soak.faults import Dealer
        from tests.soak.session import Session

        os.environ["PREFECT_API_URL"] = stack.enter_context(prefect_server("--no-services"))
        dealer = Dealer(
            seed, faults, lambda: Nodes(home, num_cpus=0, _system_config=_QUICK_TO_MISS)
        )
        stack.callback(lambda: dealer.nodes.close())
        bucket = FaultyS3(weed and stack.enter_context(seaweed(weed, Path(home, "seaweed"))))
        doors = map(stack.enter_context, [bucket.door(dealer.spoil), bucket.door()])
        session = Session(Path(home), logs, dealer, stack.enter_context(inbox()), *doors)
        session.run(seed)
        print(f"Seed {seed}: {dealer.dealt.total():,} faults ({_listed(dealer.dealt)}).")
        print(f"{_listed(session.counts)}.")
    return session.findings + [f"a process is left: {process}" for process in _left(home)]


def _listed(counts):
    return ", ".join(f"{name}: {count:,}" for name, count in counts.most_common())


def _left(home):
    """Orphans too, which are known by the folder in their environment. The fork server and its
    resource tracker end with this process."""
    for process in psutil.process_iter(["environ", "cmdline"]):
        is_ours = (process.info["environ"] or {}).get("TMPDIR") == home
        if is_ours and "multiprocessing" not in " ".join(process.info["cmdline"] or ()):
            yield from psutil.wait_procs([process], 30)[1]


def main():
    parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seaweed", metavar="WEED", help="SeaweedFS's program (default: moto)")
    given, logs, started = parser.parse_args(), Path(tempfile.mkdtemp("", "soak")), time.monotonic()
    print(f"The commands' logs are in {logs}, which stays if anything goes wrong.", flush=True)
    findings = soak(given.seed, given.faults, logs, given.seaweed)
    print(*findings, f"{len(findings)} findings in {time.monotonic() - started:.0f} s.", sep="\n")
    if not findings:
        shutil.rmtree(logs)
    return bool(findings)


if __name__ == "__main__":
    sys.exit(main())
