"""The whole spectrum: its accuracy against dense Jacobians, and its speed against its peers."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import orbitlib
from benchmarks.lyapunov.hard_spectra import SPECTRA, estimated, exact
from benchmarks.lyapunov.speed import MODEL, photographs
from benchmarks.table import Row, timed
from orbitlib.lyapunov.jacobians.operators import Network
from orbitlib.lyapunov.jacobians.whole_spectrum import whole_spectrum
from orbitlib.lyapunov.measure.evaluator import Columns, Evaluator, exact_float32
from orbitlib.lyapunov.measure.options import Options
from orbitlib.lyapunov.models.networks import as_network
from orbitlib.lyapunov.perturbation import Directions

_NATS_TO_A_BIT = math.log(2)


def rows(device: str, quick: bool) -> Iterator[Row]:
    yield hard_row(10 if quick else 100)
    small = orbitlib.load_model("timm/resnet18.a1_in1k").to(device)
    yield dense_row(small, "ResNet-18", 96, 2 if quick else 20)
    yield from resnet50_rows(orbitlib.load_model(MODEL).to(device), quick)


def resnet50_rows(model: nn.Module, quick: bool = False) -> Iterator[Row]:
    """On the model's device. The dense Jacobian at 224 pixels takes 3 GB, and minutes of a CPU."""
    if next(model.parameters()).is_cuda:
        yield dense_row(model, "ResNet-50", 224, 4)
        yield cost_row(model, 224, 128)
    else:
        yield cost_row(model, 224, 1 if quick else 4)
    yield peer_row(model, 224)


def _accuracy(found: list[Tensor], truth: tuple[Tensor, Tensor, Tensor]) -> str:
    """`found` has the entropy in nats, the count above 1, the stable rank, and the error."""
    entropy, count, rank = ((own / true - 1).abs() for own, true in zip(found, truth, strict=False))
    is_covered = (found[0] - truth[0]).abs() <= found[3]
    unknown = int(count.isnan().sum())
    return (
        f"Of {len(entropy):,}: `entropy` within 5% in {(entropy <= 0.05).sum():,}, within its "
        f"error in {is_covered.sum():,}, and {entropy.max():.1%} off at worst; `expanding` within "
        f"15% in {(count <= 0.15).sum():,}{f', and null in {unknown}' * bool(unknown)}; "
        f"`stable_rank` within 10% in {(rank <= 0.1).sum():,}"
    )


def hard_row(seeds: int) -> Row:
    found, truths = [], []
    for number, spectrum in enumerate(SPECTRA.values()):
        spectra = spectrum.float().expand(seeds, -1)
        own = estimated(spectra, 1000 + number)
        found.append(torch.stack([own.entropy, own.expanding, own.stable_rank, own.error]))
        truths.append(torch.stack(exact(spectra)))
    entropy, count, rank = torch.cat(truths, 1)
    accuracy = _accuracy(list(torch.cat(found, 1)), (entropy, count, rank))
    return Row(f"{len(SPECTRA)} hard spectra, {seeds} seeds each", "their exact sums", "", accuracy)


def dense_spectrum(network: Network, image: Tensor) -> Tensor:
    """By one of the kernel's own products for each active output, and their Gram matrix."""
    copies = 128 if image.is_cuda else 8
    jacobian = network.linearise(image.expand(copies, *image.shape))[1]
    product = jacobian.apply(torch.randn(copies, image.numel(), device=image.device))
    active = product.any(0).nonzero()[:, 0]
    pieces = []
    for outputs in active.split(copies):
        units = torch.zeros_like(product)
        units[torch.arange(len(outputs)), outputs] = 1
        pieces.append(jacobian.transpose(units)[: len(outputs)])
    dense = torch.cat(pieces)
    return torch.linalg.eigvalsh((dense @ dense.T).double()).clamp(min=0).sqrt()


def _measured(network: Network, batch: Tensor, options: Options) -> tuple[Columns, float, str]:
    """The columns, the seconds for each image, and the back end. On a GPU, after a rehearsal."""
    evaluator, found = Evaluator(network, options), {}
    Evaluator(network, Options())(batch if batch.is_cuda else batch[:1])
    seconds = timed(lambda: found.update(evaluator(batch)))
    return found, seconds / len(batch), evaluator.backend


def _entropy_alone(batch: Tensor) -> Options:
    return Options(top_k=0, entropy=True, backend="triton" if batch.is_cuda else "torch")


def dense_row(model: nn.Module, title: str, size: int, count: int) -> Row:
    network = as_network(model)
    batch, source = photographs(count, model, size)
    batch, spectra = batch.to(network.device), []
    found, seconds, backend = _measured(network, batch, _entropy_alone(batch))
    with exact_float32():
        dense = timed(lambda: spectra.extend(dense_spectrum(network, x) for x in batch)) / count
    nats = _NATS_TO_A_BIT * network.depth
    sums = [found["entropy"] * nats, found["expanding"], found["stable_rank"]]
    return Row(
        f"{title} at {size} pixels on {backend}, {source}: {seconds:.3g} s each",
        f"the dense Jacobian: {dense:.3g} s",
        f"{dense / seconds:.1f}×",
        _accuracy(
            [*sums, found["entropy_error"] * nats],
            exact(nn.utils.rnn.pad_sequence(spectra, batch_first=True)),
        ),
    )


def cost_row(model: nn.Module, size: int, count: int) -> Row:
    network = as_network(model)
    batch, source = photographs(count, model, size)
    batch = batch.to(network.device)
    found, seconds, backend = _measured(network, batch, _entropy_alone(batch))
    exponent = _measured(network, batch, Options(backend=_entropy_alone(batch).backend))[1]
    return Row(
        f"ResNet-50 at {size} pixels on {backend}, {source}: {seconds:.3g} s each",
        f"their largest exponents: {exponent:.3g} s",
        f"{seconds / exponent:.1f}× their time",
        f"`entropy_error` is {(found['entropy_error'] / found['entropy']).max():.1%} at most",
    )


class _ByTorchFunc:
    """The Jacobian at one image. The reverse pass is recorded once."""

    def __init__(self, model: nn.Module, image: Tensor) -> None:
        self._body, self._image = model.forward_features, image
        self._output, self._pull_back = torch.func.vjp(self._body, image)

    def apply(self, v: Tensor) -> Tensor:
        return torch.func.jvp(self._body, (self._image,), (v.view_as(self._image),))[1].flatten(1)

    def transpose(self, u: Tensor) -> Tensor:
        return self._pull_back(u.view_as(self._output))[0].flatten(1)

    def select(self, rows: Tensor) -> "_ByTorchFunc":
        return self


def peer_row(model: nn.Module, size: int) -> Row:
    network = as_network(model.requires_grad_(False))
    image = photographs(1, model, size)[0].to(network.device)
    found, seconds, backend = _measured(network, image, _entropy_alone(image))
    directions, theirs = Directions(image, 0), []
    by_peer = partial(whole_spectrum, random=lambda number: directions[number].flatten(1))
    with exact_float32():
        peer = timed(lambda: theirs.append(by_peer(_ByTorchFunc(model, image))))
    ratio = found["entropy"] * _NATS_TO_A_BIT * network.depth / theirs[0].entropy
    return Row(
        f"The same on {backend}, one image: {seconds:.3g} s",
        f"that quadrature over `torch.func`: {peer:.3g} s",
        f"{peer / seconds:.1f}×",
        f"They differ by {abs(float(ratio) - 1):.1%}, from other probes",
    )
