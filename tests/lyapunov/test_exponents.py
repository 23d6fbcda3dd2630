import math

import pytest
import torch
from torch import nn

import orbitlib
from orbitlib import InputError, lyapunov_exponents
from orbitlib.lyapunov.measure.batches import in_batches
from orbitlib.lyapunov.models.networks import as_network
from orbitlib.lyapunov.perturbation import Directions
from tests.networks import noise, randomised, small_resnet

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def dense_logs(function, x):
    jacobian = torch.func.jacfwd(function)(x[None]).reshape(-1, x.numel())
    return torch.linalg.svdvals(jacobian).log()


def hidden(model):
    return nn.Sequential(*list(model.children())[:-2])


def linear(matrix):
    layer = nn.Linear(*matrix.shape[::-1], dtype=torch.float64)
    layer.weight.data = matrix.double()
    return layer


def perceptron():
    return nn.Sequential(nn.Linear(12, 30), nn.Tanh(), nn.Linear(30, 9), nn.GELU()), (12,)


def convolutional():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Conv2d(4, 3, 2)
    return randomised(nn.Sequential(*layers)), (2, 6, 6)


def attention():
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), (3, 8)


@pytest.mark.parametrize("make", [perceptron, convolutional, attention])
def test_any_module_matches_a_dense_svd(make):
    torch.manual_seed(0)
    model, shape = make()
    model, batch = model.double(), noise(3, *shape).double()
    result = lyapunov_exponents(model, batch, 4, depth=2, tolerance=1e-6)
    for row, x in enumerate(batch):
        jacobian = torch.autograd.functional.jacobian(model, x[None]).reshape(-1, x.numel())
        truth = torch.linalg.svdvals(jacobian)[:4].log()
        assert torch.allclose(2 * result.spectrum[row], truth, atol=1e-6, rtol=0)
    assert result.converged.all()


@pytest.mark.parametrize("device", DEVICES)
def test_every_column_of_a_resnet_matches_its_definition(device):
    model, batch = small_resnet().double(), noise(2, 3, 9, 9).double()
    body = hidden(model)
    truth = torch.stack([dense_logs(body, x)[:3] for x in batch])
    state, logits = body(batch), model(batch)
    result = lyapunov_exponents(
        small_resnet().to(device, torch.float64),
        batch,
        3,
        tolerance=1e-6,
        features=True,
        direction=True,
    )

    def close(value, expected):
        return torch.allclose(value, expected, atol=1e-6, rtol=0)

    assert result.depth == 9
    assert close(result.spectrum * 9, truth)
    assert close(result.log_growth, truth[:, 0])
    assert close(result.exponent, truth[:, 0] / 9)
    ratio = batch.flatten(1).norm(dim=1) / state.flatten(1).norm(dim=1)
    assert close(result.relative_log_growth, truth[:, 0] + ratio.log())
    for block in range(4):
        tangent = torch.func.jvp(body[: 5 + block], (batch,), (result.direction,))[1]
        assert close(result.layer_growth[:, block], tangent.flatten(1).norm(dim=1).log())
    assert torch.equal(result.predicted, logits.argmax(1))
    assert close(result.margin, -logits.topk(2).values.diff()[:, 0])
    assert close(result.features, state.mean((2, 3)))


def test_an_orthogonal_map_repeats_one_value_and_grows_every_direction_alike():
    model = linear(3 * torch.linalg.qr(noise(10, 10).double()).Q)
    result = lyapunov_exponents(model, noise(2, 10).double(), 5, depth=1, trials=3)
    assert (result.spectrum - math.log(3)).abs().max() < 1e-9
    assert (result.perturbation_exponent - math.log(3)).abs().max() < 1e-6


def test_a_zero_jacobian_converges_to_minus_infinity():
    dead = small_resnet()
    dead.bn1.bias.fill_(-1e4)
    for model, depth, batch in [
        (linear(torch.zeros(4, 5)), 1, noise(2, 5).double()),
        (dead, None, noise(2, 3, 16, 16)),
    ]:
        result = lyapunov_exponents(model, batch, 2, depth=depth)
        assert (result.spectrum == -math.inf).all()
        assert (result.perturbation_exponent == -math.inf).all()
        assert result.converged.all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_small_epsilon_agrees_with_the_infinitesimal_estimate(dtype):
    model, batch = small_resnet().to(dtype), noise(2, 3, 32, 32).to(dtype)
    limit, small, large = (
        lyapunov_exponents(model, batch, trials=3, epsilon=epsilon).perturbation_exponent
        for epsilon in (None, 1e-6, 1e3)
    )
    assert (small - limit).abs().max() < 1e-5
    assert (large - limit).abs().min() > 1e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("fast", "epsilon"), [(True, None), (False, None), (True, 0.5)])
def test_noise_grows_by_named_block_as_real_differences_do(fast, epsilon, device):
    model, batch = small_resnet().double(), noise(2, 3, 9, 9).double()
    body, step = hidden(model), epsilon or 1e-7
    network = as_network(small_resnet().to(device, torch.float64), "logits", fast=fast)
    result = lyapunov_exponents(network, batch, trials=2, epsilon=epsilon)
    assert result.blocks == ("layer1.0", "layer2.0", "layer3.0", "layer4.0")

    def growth(part):
        ends = (part(batch + step * Directions(batch, 0)[trial]) for trial in range(2))
        return sum(((end - part(batch)).flatten(1).norm(dim=1) / step).log() for end in ends) / 2

    truth = torch.stack([growth(body[: 5 + block]) for block in range(4)], 1)
    assert torch.allclose(result.layer_noise_growth, truth, atol=1e-5)
    assert torch.allclose(result.perturbation_exponent * 10, growth(model), atol=1e-5)


@pytest.mark.parametrize(("at", "names"), [("hidden", "0121"), ("2", "012"), ("logits", "012145")])
def test_blocks_are_named_in_the_order_of_their_calls(at, names):
    twice = nn.Tanh()
    parts = nn.Conv2d(2, 3, 1), twice, nn.Conv2d(3, 2, 1), twice, nn.Flatten(), nn.Linear(8, 2)
    result = lyapunov_exponents(nn.Sequential(*parts), noise(2, 2, 2, 2), at=at)
    assert result.blocks == tuple(names)
    assert result.layer_growth.shape == result.layer_noise_growth.shape == (2, len(names))


def test_an_input_gets_the_same_numbers_in_any_batch_and_any_mode():
    model, batch = small_resnet(), noise(5, 3, 32, 32)
    together = lyapunov_exponents(model, batch)
    with torch.inference_mode():
        apart = lyapunov_exponents(model.train(), batch.flip(0), batch_size=2)
    assert model.training
    assert torch.allclose(together.log_growth, apart.log_growth.flip(0), atol=1e-4)
    assert torch.allclose(together.perturbation_exponent, apart.perturbation_exponent.flip(0))
    other = lyapunov_exponents(model, batch, seed=1)
    assert not torch.allclose(together.perturbation_exponent, other.perturbation_exponent)


def test_the_general_path_is_not_silenced_by_inference_mode():
    model = linear(torch.diag(torch.tensor([2.0, 1.0])))
    with torch.inference_mode():
        result = lyapunov_exponents(model, noise(1, 2).double(), depth=1)
    assert float(result.log_growth) == pytest.approx(math.log(2))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_reduced_precision_is_checked_in_float32(precision, device):
    model, batch = small_resnet(), noise(2, 3, 16, 16)
    exact = lyapunov_exponents(model, batch, 2, tolerance=1e-5)
    rough = lyapunov_exponents(model.to(device), batch, 2, tolerance=1e-4, precision=precision)
    assert (rough.residual <= 1e-4).all()
    assert (rough.spectrum - exact.spectrum).abs().max() * exact.depth < 1e-4


def test_tangents_that_overflow_float16_still_give_the_right_answer():
    model, batch = small_resnet(), noise(1, 3, 16, 16)
    model.bn1.weight *= 1e7
    half = lyapunov_exponents(model, batch, precision="float16")
    assert half.converged.all()
    assert torch.allclose(half.log_growth, lyapunov_exponents(model, batch).log_growth, atol=1e-3)


def test_too_few_rounds_and_nan_inputs_are_reported_as_not_converged():
    model, batch = small_resnet(), noise(2, 3, 32, 32)
    assert not lyapunov_exponents(model, batch, max_iterations=2).converged.any()
    batch[0, 0, 3, 3] = math.nan
    result = lyapunov_exponents(model, batch)
    assert result.converged.tolist() == [False, True]
    assert result.exponent.isnan().tolist() == [True, False]


def test_running_out_of_memory_halves_the_batch():
    sizes = []

    def compute(batch):
        sizes.append(len(batch))
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return {"x": batch}

    parts = in_batches(compute, torch.arange(9), 8)
    assert torch.cat([part["x"] for part in parts]).tolist() == list(range(9))
    assert sizes == [8, 4, 2, 2, 2, 2, 1]


@pytest.mark.cuda
def test_a_gpu_short_of_memory_gives_the_cpus_numbers():
    model, batch = small_resnet(), noise(64, 3, 128, 128)
    truth = lyapunov_exponents(model, batch[:4]).log_growth
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(4e8 / torch.cuda.mem_get_info()[1])
    try:
        result = lyapunov_exponents(model.cuda(), batch, batch_size=64)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.allclose(result.log_growth[:4], truth, atol=5e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "depth="),
        ({"depth": 1, "top_k": 4}, "only 3 singular values"),
        ({"depth": 1, "trials": 0}, "trials=0"),
        ({"depth": 1, "epsilon": 1e-30}, "lost in rounding"),
        ({"depth": 1, "at": "top"}, "no layer"),
    ],
)
def test_wrong_arguments_are_named(options, words):
    with pytest.raises(InputError, match=words):
        lyapunov_exponents(nn.Linear(5, 3), noise(2, 5), **options)


def test_the_stretch_is_the_defined_one():
    image = noise(3, 301, 150).sigmoid()
    resized = nn.functional.interpolate(
        image[None], (224, 224), mode="bilinear", antialias=True, align_corners=False
    )
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    assert torch.allclose(
        orbitlib.prepare_images([image], resize="stretch"), (resized - mean) / std, atol=1e-5
    )
    plain = orbitlib.prepare_images(
        [image], resize="stretch", image_size=8, mean=[0] * 3, std=[1] * 3
    )
    assert plain.shape == (1, 3, 8, 8)
    assert float(plain.mean()) == pytest.approx(float(image.mean()), abs=1e-2)


def test_a_model_may_set_cudnns_flags_and_finds_them_as_they_were():
    class Flagged(torch.nn.Linear):
        def forward(self, x):
            with torch.backends.cudnn.flags(enabled=False):
                return super().forward(x)

    model, before = Flagged(3, 2), torch.backends.cudnn.allow_tf32
    found = lyapunov_exponents(model, torch.ones(1, 3), depth=1).log_growth
    assert found.item() == pytest.approx(torch.linalg.svdvals(model.weight)[0].log().item(), 1e-4)
    assert torch.backends.cudnn.allow_tf32 == before


@pytest.mark.parametrize("fast", [True, False])
def test_the_largest_exponent_alone_has_its_directions_growth_and_residual(fast):
    model, batch = small_resnet().double(), noise(4, 3, 9, 9).double()
    body = hidden(model)
    result = lyapunov_exponents(as_network(model, fast=fast), batch, direction=True)
    v, sigma = result.direction, result.log_growth.exp()
    for block in range(4):
        tangent = torch.func.jvp(body[: 5 + block], (batch,), (v,))[1]
        assert torch.allclose(result.layer_growth[:, block], tangent.flatten(1).norm(dim=1).log())
    pulled = torch.func.vjp(body, batch)[1](tangent)[0].flatten(1) / sigma[:, None] ** 2
    assert ((pulled - v.flatten(1)).norm(dim=1) <= result.residual + 1e-9).all()
    assert result.converged.all()
