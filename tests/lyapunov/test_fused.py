"""The Triton back end against the torch one: on a GPU if there is one, else in the interpreter."""

import itertools
import json
import logging
import os
import subprocess
import sys
import textwrap
from dataclasses import replace

import pytest
import torch
import torchvision

from orbitlib import InputError, lyapunov_exponents
from orbitlib.files.locations import Location
from orbitlib.lyapunov.jacobians import backends
from orbitlib.lyapunov.jacobians.convolutions import Convolution
from orbitlib.lyapunov.measure.evaluator import Evaluator, exact_float32
from orbitlib.lyapunov.measure.options import Options
from orbitlib.lyapunov.models.networks import as_network
from tests.networks import narrow_resnet, noise, randomised, relative_gap

triton = pytest.importorskip("triton")

from orbitlib.lyapunov.jacobians.fused import layers, tiles  # noqa: E402
from orbitlib.lyapunov.jacobians.fused.resnet import fuse  # noqa: E402

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
pytestmark = [pytest.mark.cuda] if DEVICE == "cuda" else []


@pytest.fixture(autouse=True)
def exact():
    with exact_float32():
        yield


def maps(values):
    rows = torch.arange(len(values), device=values.device)
    return layers.Maps(values.permute(0, 2, 3, 1).contiguous(), rows)


def plain(found):
    return found.values.permute(0, 3, 1, 2).double() / found.gain


@pytest.mark.parametrize(
    ("side", "stride", "padding", "dilation", "size"),
    [
        (1, 1, 0, 1, (9, 8)),
        (1, 2, 0, 1, (7, 10)),
        (3, 1, 1, 1, (5, 14)),
        (3, 2, 1, 1, (11, 8)),
        (3, 2, 1, 1, (1, 2)),
        (3, 1, 2, 2, (6, 7)),
        (3, 2, 2, 2, (8, 7)),
        (3, 3, 0, 2, (9, 11)),
    ],
)
def test_a_layer_in_tiles_of_a_gpu(side, stride, padding, dilation, size, monkeypatch):
    monkeypatch.setattr(tiles, "interpreter_tile", lambda pixels: tiles.Tile(64, 32, 32))
    weight, bias = (noise(*shape).to(DEVICE) for shape in [(64, 64, side, side), (64,)])
    layer = layers.Layer(Convolution(weight, bias, stride, padding, dilation))

    def convolve(x):
        return torch.conv2d(x, weight.double(), None, stride, padding, dilation)

    x = noise(2, 64, *size, seed=1).to(DEVICE)
    linear, pull_back = torch.func.vjp(convolve, x.double())
    onto = noise(*linear.shape, seed=2).to(DEVICE)
    truth = (linear + bias[:, None, None] + onto).relu()
    bits = torch.empty(2, *truth.shape[2:], 2, dtype=torch.int32, device=DEVICE)
    assert relative_gap(plain(layer.forward(maps(x), 1.0, maps(onto), bits)), truth) < 1e-6
    # The second image alone, which must find its own masks.
    second = maps(x.half()).take(torch.tensor([1]))
    pushed = layer.forward(second, 4.0, maps(onto[1:].half()), bits)
    assert relative_gap(plain(pushed), ((linear + onto) * (truth > 0))[1:]) < 1e-3
    pulled = layer.transposed(maps(onto.half()), size, 0.5)
    assert relative_gap(plain(pulled), pull_back(onto.double())[0]) < 1e-3


@pytest.mark.parametrize(
    ("block", "options", "at", "size"),
    [
        ("basic", {"layers": (1, 2, 1, 1)}, "hidden", (37, 50)),
        ("bottleneck", {"layers": (2, 1, 1, 1), "output_stride": 16}, "logits", (30, 19)),
        ("basic", {"in_chans": 1}, "hidden", (8, 9)),
        ("cifar", {}, "hidden", (7, 10)),
    ],
)
def test_products_equal_torchs_and_are_adjoint(block, options, at, size):
    model = narrow_resnet(block.replace("cifar", "basic"), **options)
    if block == "cifar":
        model.conv1, model.maxpool = torch.nn.Conv2d(3, 64, 3, 1, 1), torch.nn.Identity()
    network = as_network(model.to(DEVICE), at)
    x = noise(3, options.get("in_chans", 3), *size).to(DEVICE)
    (ours, fused), (theirs, frozen) = fuse(network).linearise(x), network.linearise(x)
    assert relative_gap(ours.output, theirs.output) < 1e-5
    assert relative_gap(ours.logits, theirs.logits) < 1e-5

    rows = torch.tensor([2, 0], device=DEVICE)
    bits, fused, frozen = fused.bits, fused.select(rows), frozen.select(rows)
    assert fused.bits is bits
    v, u = (noise(2, t[0].numel(), seed=s).to(DEVICE) for s, t in enumerate((x, ours.output), 1))
    pushed, pulled = fused.apply(v), fused.transpose(u)
    assert relative_gap(pushed, frozen.apply(v)) < 2e-3
    assert relative_gap(pulled, frozen.transpose(u)) < 2e-3
    assert relative_gap(fused.block_norms(v), frozen.block_norms(v)) < 1e-3
    assert (
        relative_gap((pulled * fused.transpose(u)).sum(1), (u * fused.apply(pulled)).sum(1)) < 1e-3
    )


def test_a_whole_resnet_gives_a_dense_jacobians_values():
    model, batch = narrow_resnet(), noise(2, 3, 9, 10)
    result = lyapunov_exponents(model.to(DEVICE), batch, 2, backend="triton", features=True)
    twin = lyapunov_exponents(model, batch, 2, backend="torch", features=True)
    dense = torch.func.vmap(torch.func.jacrev(model.cpu().double().forward_features))
    truth = torch.linalg.svdvals(dense(batch[:, None].double()).reshape(2, -1, 270))[:, :2].log()
    assert (result.backend, twin.backend) == ("triton", "torch")
    assert result.converged.all()
    assert 0 < (result.spectrum * result.depth - truth).abs().max() < 2e-3
    for name in ("perturbation_exponent", "margin", "features", "relative_log_growth"):
        assert torch.allclose(getattr(result, name), getattr(twin, name), atol=1e-3), name
    assert torch.allclose(result.layer_growth, twin.layer_growth, atol=1e-2)
    assert torch.allclose(result.layer_noise_growth, twin.layer_noise_growth, atol=2e-3)


@pytest.mark.parametrize("factor", [1e12, 1e-12])
def test_large_and_tiny_weights_stay_on_triton_and_stay_right(factor, caplog):
    model, batch = narrow_resnet(), noise(1, 3, 8, 8)
    model.bn1.weight *= factor
    model.bn1.bias *= factor
    model.layer2[0].conv1.weight /= factor**0.5
    result = lyapunov_exponents(model.to(DEVICE), batch, backend="triton", max_iterations=2)
    assert (result.backend, caplog.messages) == ("triton", [])
    truth = lyapunov_exponents(model.double(), batch.double(), max_iterations=2).log_growth
    assert torch.allclose(result.log_growth, truth, atol=2e-3)


@pytest.mark.parametrize("factor", [2.0**20, 2.0**-22])
def test_images_that_leave_float16s_range_are_computed_again(factor, caplog):
    network, batch = as_network(narrow_resnet().to(DEVICE)), noise(2, 3, 8, 8)
    evaluator = Evaluator(network, Options(backend="triton", max_iterations=1))
    evaluator._lineariser.forward_gains[-1] *= factor
    truth = Evaluator(network, Options(backend="torch", max_iterations=1))(batch)
    assert torch.equal(evaluator(batch)["log_growth"], truth["log_growth"])
    assert "computed again on torch" in caplog.text


def lopsided():
    """The same function, with one channel a trillion times the size of the others."""
    model = narrow_resnet()
    model.layer1[0].bn1.weight[0] *= 1e12
    model.layer1[0].bn1.bias[0] *= 1e12
    model.layer1[0].conv2.weight[:, 0] /= 1e12
    return model


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lopsided, {}, "too wide a range"),
        (lambda: narrow_resnet("bottleneck", cardinality=2), {}, "grouped"),
        (lambda: narrow_resnet(channels=(64, 48, 32, 32)), {}, "multiples of 32"),
        (lambda: narrow_resnet().double(), {}, "float64"),
        (lambda: narrow_resnet(act_layer=torch.nn.SiLU), {}, "not a ResNet of known parts"),
        (narrow_resnet, {"tolerance": 1e-5}, "no tolerance below"),
    ],
)
def test_what_triton_cannot_serve_goes_to_torch(make, options, words, caplog):
    model, batch = make().to(DEVICE), noise(1, 3, 8, 8)
    result = lyapunov_exponents(model, batch, backend="triton", **options)
    truth = lyapunov_exponents(model, batch, backend="torch", **options)
    assert result.backend == "torch"
    assert torch.allclose(result.log_growth, truth.log_growth)
    assert words in caplog.text


def test_triton_on_a_cpu_needs_its_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(InputError, match="needs a GPU, or TRITON_INTERPRET=1"):
        lyapunov_exponents(narrow_resnet(), noise(1, 3, 8, 8), backend="triton")


def too_steep(network):
    return replace(network, stem=replace(network.stem, weight=network.stem.weight * 1.02))


def broken(network):
    raise RuntimeError("no such instruction")


def same(network):
    return replace(network)


@pytest.mark.parametrize(
    ("factory", "seconds", "words"),
    [
        (same, [0, 1, 1, 3], None),
        (same, [0, 4, 4, 6], "2.0 times as long"),
        (too_steep, [0, 1, 1, 3], "rows differ"),
        (broken, [], "no such instruction"),
    ],
)
def test_a_back_end_on_trial_must_be_equal_and_faster(factory, seconds, words, monkeypatch, caplog):
    backend = backends.Backend(f"{__name__}:{factory.__name__}")
    monkeypatch.setitem(backends.BACKENDS, "candidate", backend)
    monkeypatch.setattr("orbitlib.lyapunov.measure.evaluator.perf_counter", iter(seconds).__next__)
    evaluator = Evaluator(as_network(narrow_resnet().to(DEVICE)), Options())
    with caplog.at_level(logging.WARNING):
        evaluator.try_backend("candidate", noise(2, 3, 8, 8))
    assert evaluator.backend == ("torch" if words else "candidate")
    assert [words in message for message in caplog.messages] == [True] * bool(words)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (narrow_resnet, "instead of candidate: its rows differ"),
        (lambda: narrow_resnet(act_layer=torch.nn.SiLU), "triton cannot serve this model"),
    ],
)
def test_auto_tries_even_a_batch_of_one_and_says_why_not(make, words, monkeypatch, caplog):
    """The first back end stands for a GPU's Triton, whose interpreter would take a minute."""
    monkeypatch.setitem(backends.BACKENDS, "candidate", backends.Backend(f"{__name__}:too_steep"))
    name = "candidate" if "candidate" in words else "triton"
    monkeypatch.setattr("orbitlib.lyapunov.measure.evaluator.candidate", lambda device: name)
    assert lyapunov_exponents(make().to(DEVICE), noise(1, 3, 8, 8)).backend == "torch"
    assert words in caplog.text


def test_the_entropy_alone_has_its_back_end_tried_too(monkeypatch, caplog):
    monkeypatch.setitem(backends.BACKENDS, "candidate", backends.Backend(f"{__name__}:too_steep"))
    monkeypatch.setattr("orbitlib.lyapunov.measure.evaluator.candidate", lambda device: "candidate")
    evaluator = Evaluator(as_network(narrow_resnet().to(DEVICE)), Options(0, entropy=True))
    assert "spectrum" not in evaluator(noise(1, 3, 8, 8))
    assert "instead of candidate: its rows differ" in caplog.text


def poisoning(network):
    raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")


def test_a_cuda_fault_on_trial_is_not_taken_for_a_fault_of_the_back_end(monkeypatch):
    monkeypatch.setitem(backends.BACKENDS, "candidate", backends.Backend(f"{__name__}:poisoning"))
    evaluator = Evaluator(as_network(narrow_resnet().to(DEVICE)), Options())
    with pytest.raises(torch.AcceleratorError):
        evaluator.try_backend("candidate", noise(2, 3, 8, 8))


@pytest.mark.cuda
def test_a_real_cuda_fault_is_told_from_other_errors():
    script = """
        import torch
        from orbitlib.lyapunov.jacobians.backends import is_cuda_fault
        ones = torch.ones(1, device="cuda")
        assert not is_cuda_fault(RuntimeError())
        ones[torch.tensor([5], device="cuda")]
        print(is_cuda_fault(RuntimeError()))
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    assert subprocess.run(command, capture_output=True, text=True).stdout.split() == ["True"]


def test_tiles_are_tuned_only_for_a_backlog_that_repays_it(monkeypatch, tmp_path):
    chosen, folder = [], Location.of(tmp_path)
    monkeypatch.setitem(backends.BACKENDS, "triton", backends.Backend(f"{__name__}:same"))
    monkeypatch.setattr(tiles, "choose", lambda device, *choice: chosen.append(choice))
    monkeypatch.setattr(
        "orbitlib.lyapunov.measure.evaluator.perf_counter", itertools.count().__next__
    )
    network, batch = as_network(narrow_resnet().to(DEVICE)), noise(2, 3, 8, 8)
    evaluator = Evaluator(network, Options(backend="triton"), folder)
    for backlog in (1e6, 1e6, 1900, 2100):  # half a second each, once two batches are timed
        evaluator(batch, backlog=backlog)
    assert chosen == [(folder, False)] * 4 + [(folder, True)]


@pytest.mark.cuda
def test_tuned_tiles_give_the_default_tiles_rows_and_are_kept(tmp_path):
    network, batch = as_network(narrow_resnet().cuda()), noise(8, 3, 64, 64)
    evaluator = Evaluator(network, Options(backend="triton"), Location.of(tmp_path))
    growths = [evaluator(batch, backlog=1e12)["log_growth"] for _ in range(3)]
    assert torch.allclose(growths[0], growths[2], atol=5e-3)
    assert list(tmp_path.glob("tiles-*.json"))


@pytest.mark.cuda
def test_auto_takes_triton_on_a_gpu_and_repeats_exactly():
    torch.manual_seed(0)
    network = as_network(randomised(torchvision.models.resnet50()).cuda())
    first, second = (lyapunov_exponents(network, noise(70, 3, 224, 224)) for _ in range(2))
    assert first.backend == "triton"
    assert torch.equal(first.log_growth, second.log_growth)


def test_tiles_are_tuned_once_and_shared_through_their_file(tmp_path):
    file = Location.of(tmp_path / "cache" / "tiles.json")
    first, second = tiles.TileCache(file), tiles.TileCache(file)

    def seconds(tile):
        if tile.pixels == 256:
            raise triton.OutOfResources(2, 1, "shared memory")
        return 1 / (tile.pixels * tile.outputs)

    assert first.tune("a", list(tiles.TANGENT_TILES), seconds) == tiles.Tile(128, 256, 64, 8)
    second.tune("b", [tile.within(96, 32) for tile in tiles.TANGENT_TILES], seconds)
    assert second.tune("a", list(tiles.TANGENT_TILES), None) == first.get("a")
    later = tiles.TileCache(file)
    assert [later.get(kind) for kind in "abc"] == [first.get("a"), tiles.Tile(128, 32, 32), None]


@pytest.mark.parametrize(
    ("capability", "product", "shared"), [(80, "mma", 163), (90, "wgmma", 227)]
)
def test_every_kernel_compiles_for_the_tensor_cores(capability, product, shared):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.lyapunov.compiling", str(capability)]
    ending = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ending.returncode == 0, ending.stderr
    built = [json.loads(line) for line in ending.stdout.splitlines()]
    assert {line["kernel"] for line in built} == {"convolve", "pool", "unpool"}
    convolutions = [line for line in built if line["kernel"] == "convolve"]
    used = {tuple(line["tile"]) for line in convolutions}
    assert used >= {*tiles.TANGENT_TILES, *tiles.TRAJECTORY_TILES}
    for line in convolutions:
        assert (line["products"], line["copies"]) == ([product], ["0x10"]), line
        assert line["shared"] <= shared * 1024, line
