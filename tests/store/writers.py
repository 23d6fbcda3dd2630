"""Runs for other processes to publish."""

import os
import signal
import sys
import time

import pyarrow as pa

from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.publishing import move, open_run

_WRITES = {move.__code__, Location.remove.__code__, Location.writing.__wrapped__.__code__}
_WRITES |= {Location.exchange.__code__}


def publish(root, value, job="night", keep=None, pause=0.0, grace=3600):
    """Two parts of `lyapunov` and one of its classes, all of which hold `value`."""
    with open_run(Store(Location.of(root)), job, "lyapunov", keep, grace) as draft:
        began = time.time()
        for name in "ab":
            draft.write("lyapunov", pa.table({"path": [name], "exponent": [value]}))
        draft.write("lyapunov_classes", pa.table({"count": [2], "mean": [value]}))
        time.sleep(pause)
        draft.publish(rows=2, settings=f'{{"held": [{began}, {time.time()}]}}')


def publish_until_killed(root, value, step):
    """Die, with no chance to tidy up, just before the `step`-th change to the store."""
    left = iter(range(step, -1, -1))

    def watch(frame, event, _):
        if event == "call" and frame.f_code in _WRITES and not next(left):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(watch)
    publish(root, value, keep=1, grace=0)
