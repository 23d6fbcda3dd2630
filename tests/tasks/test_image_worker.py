import threading
from types import SimpleNamespace

import numpy as np
from PIL import Image

from orbitlib.locations import Location
from orbitlib.lyapunov.preprocessing import Preprocessing
from orbitlib.readers.image_sets import Entry
from tasks.workers.images import _decoded
from tasks.workers.runtime import Context


def test_one_thread_decodes_every_shard_even_after_one_is_cut_short(tmp_path):
    """A thread to a shard would grow the worker by a heap to a shard."""
    file = tmp_path / "a.png"
    Image.new("RGB", (8, 8)).save(file)
    entries = [Entry(f"{n}", None, "", Location.of(file), file.stat().st_size) for n in range(30)]
    threads = set()

    def prepare(channels):
        threads.add(threading.current_thread())
        return Preprocessing(4)(channels)

    def shard():
        method, known = SimpleNamespace(preprocessing=prepare), np.array([], "S64")
        return _decoded(entries, method, known, Context("cpu", 1, 60, None))

    cut_short = shard()
    next(cut_short)
    cut_short.close()
    assert [image.entry for image in shard() if image.input is not None] == entries
    assert len(threads) == 1
