"""A worker's own code, without Ray."""

import faulthandler
import io
import threading

import numpy as np
import pytest
import torch
from PIL import Image

import orbitlib
from benchmarks.lyapunov.gpu import Stored, run_worker
from orbitlib.lyapunov.models.networks import as_network
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.readers.images.listing import list_images
from tasks.cluster.context import Context
from tasks.lyapunov.feeding import Feeder
from tests.networks import narrow_resnet
from tests.pictures import samples, write_folders

CPU = torch.device("cpu")


@pytest.fixture
def entries(tmp_path):
    yield list_images(write_folders(tmp_path, samples(30))).entries
    faulthandler.cancel_dump_traceback_later()


def feeder(is_wanted=lambda digest, label: True, kind="cpu"):
    return Feeder(Context(kind, 1, 60, None), Preprocessing(8), is_wanted, lambda: 4)


def test_one_thread_decodes_every_stage_even_after_one_is_cut_short(entries):
    """A thread to a stage would grow the worker by a heap each time."""
    threads = set()
    noting = feeder(lambda digest, label: not threads.add(threading.current_thread()))
    cut_short = noting.bundles([entries], CPU)
    next(cut_short)
    cut_short.close()
    assert [i.entry for bundle in noting.bundles([entries], CPU) for i in bundle.images] == entries
    assert len(threads) == 1


def test_the_next_shard_is_read_before_this_one_is_done(entries):
    asked = threading.Event()

    def shards():
        yield entries[:6]
        yield entries[6:9]
        asked.set()

    bundles = feeder().bundles(shards(), CPU)
    first = next(bundles)
    assert asked.wait(60)
    shapes = [(len(bundle.batch), bundle.ends_shard) for bundle in [first, *bundles]]
    assert shapes == [(4, False), (2, True), (3, True)]


def test_images_that_travel_as_bytes_become_the_same_inputs(tmp_path):
    random = np.random.default_rng(0)
    pairs = []
    for shape in [(9, 31, 3), (5, 7, 4), (40, 33, 3), (11, 3), (8, 8, 3)]:
        Image.fromarray(random.integers(0, 256, shape, np.uint8)).save(file := io.BytesIO(), "PNG")
        pairs.append(("a", file.getvalue()))
    entries = list_images(write_folders(tmp_path, pairs)).entries
    for_gpu = feeder(kind="cuda")
    kinds = [for_gpu._pixels(content).dtype.name for _, content in pairs]
    assert kinds == ["uint8", "float32", "float32", "uint8", "uint8"]
    inputs = torch.cat([bundle.batch for bundle in for_gpu.bundles([entries], CPU)])
    images = [orbitlib.read_image(entry.file) for entry in entries]
    assert torch.allclose(
        inputs, orbitlib.prepare_images(images, image_size=8, resize="stretch"), atol=1e-5
    )


@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "torch"), pytest.param("cuda", "triton", marks=pytest.mark.cuda)],
)
def test_files_become_the_kernels_rows(entries, tmp_path, device, backend):
    model = narrow_resnet()
    rows, usage = run_worker(Stored(as_network(model)), tmp_path, device, backend, 16)
    images = [orbitlib.read_image(tmp_path / path) for path in rows["path"].to_pylist()]
    truth = orbitlib.lyapunov_exponents(model, orbitlib.prepare_images(images, image_size=16))
    assert (len(rows), usage.backends) == (30, {backend})
    for name in ("log_growth", "perturbation_exponent"):
        assert rows[name].to_numpy() == pytest.approx(getattr(truth, name).numpy(), abs=2e-3)
