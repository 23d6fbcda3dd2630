"""A training step, and a million reconstructions, against torchdiffeq's dopri5.

Both sides run the same fitted model in float32, with the same encoder and optimiser. dopri5 gets
the loosest tolerance at which its flows are as accurate as ours, and its fastest batch size.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.manifold_clouds import DIMS, available, cloud
from benchmarks.table import Row, fastest
from orbitlib.manifold import OrbitManifold
from orbitlib.manifold.descent import BATCH, Adam, risk
from orbitlib.manifold.model import Model

_CLOUDS = ("Swiss roll", "torus", "bunny")
_TOLERANCES = 10 ** -np.arange(1, 7.1, 0.25)
_PEER_BATCHES = (2048, 8192, 32_768, 131_072)


def rows(device: str, quick: bool) -> Iterator[Row]:
    """Two rows for each cloud. `quick` takes one cloud, and a fifth of the points."""
    for name in [name for name in _CLOUDS if name in available()][: 1 if quick else None]:
        points = cloud(name, 0)
        orbit = OrbitManifold(DIMS[name], device=device).fit(points)
        many = np.resize(points, (200_000 if quick else 1_000_000, points.shape[1]))
        yield training_row(name, orbit, points)
        yield reconstruction_row(name, orbit, many)


def training_row(name: str, orbit: OrbitManifold, points: np.ndarray) -> Row:
    model = orbit._model
    encoder, decoder = copy.deepcopy(model.encoder), copy.deepcopy(model.decoder)
    batches = model.tensor(model.frame.lower(points[: 8 * BATCH])).split(BATCH)
    reach = encoder(torch.cat(batches)).detach().abs().amax(dim=0)
    decoder.steps = (reach.cpu() / torch.tensor(model.strides)).ceil().int().tolist()
    gap = _gap_meter(model, points[: 8 * BATCH], BATCH)
    ours = gap(decoder)
    tolerance, theirs = _matched(lambda t: gap(partial(decoder.adaptive, tolerance=t)), ours)
    adam, heights = Adam(encoder, decoder), batches[0].new_zeros(BATCH)

    def steps(decode: Callable[[Tensor], Tensor]) -> None:
        for batch in batches:
            # At a rate of zero the step does all its work, and both sides keep the same model.
            adam.step(risk(encoder, decode, batch, heights), 0.0)

    adaptive = partial(decoder.adaptive, tolerance=tolerance)
    fast, slow = fastest([partial(steps, decoder), partial(steps, adaptive)], 5)
    return Row(
        f"One orbit training step, {name}: {1e3 * fast / len(batches):.2f} ms",
        f"torchdiffeq dopri5: {1e3 * slow / len(batches):.1f} ms",
        f"{slow / fast:.1f}×",
        f"flow error {ours:.1e} against {theirs:.1e}",
    )


def reconstruction_row(name: str, orbit: OrbitManifold, points: np.ndarray) -> Row:
    model, sample = orbit._model, points[:2048]
    gap = _gap_meter(model, sample, len(sample))
    ours = gap(model.flows)
    tolerance, theirs = _matched(lambda t: gap(partial(model.decoder.adaptive, tolerance=t)), ours)

    @torch.no_grad()
    def peer(given: np.ndarray, batch: int) -> np.ndarray:
        blocks = model.tensor(orbit.transform(given)).split(batch)
        decoded = torch.cat([model.decoder.adaptive(block, tolerance) for block in blocks])
        return model.frame.lift(decoded.double().cpu().numpy())

    trials = [partial(peer, points[: max(_PEER_BATCHES)], batch) for batch in _PEER_BATCHES]
    batch = _PEER_BATCHES[int(np.argmin(fastest(trials, 1)))]
    fast, slow = fastest(
        [lambda: orbit.inverse_transform(orbit.transform(points)), partial(peer, points, batch)], 2
    )
    return Row(
        f"Encoding and decoding {len(points):,} points, {name}: {fast:.2f} s",
        f"torchdiffeq dopri5: {slow:.1f} s",
        f"{slow / fast:.1f}×",
        f"flow error {ours:.1e} against {theirs:.1e}",
    )


def _gap_meter(
    model: Model, points: np.ndarray, batch: int
) -> Callable[[Callable[[Tensor], Tensor]], float]:
    """Measures a decoder's largest distance from a tight float64 solve, relative to the radius."""
    times = model.encode(points)
    truth = torch.as_tensor(model.frame.lower(model.reference(times)))

    def gap(decode: Callable[[Tensor], Tensor]) -> float:
        decoded = torch.cat([decode(block).detach() for block in model.tensor(times).split(batch)])
        return float((decoded.cpu() - truth).norm(dim=1).max())

    return gap


def _matched(gap: Callable[[float], float], wanted: float) -> tuple[float, float]:
    """The loosest tolerance whose gap is at most `wanted`, else the tightest; and that gap."""
    for tolerance in _TOLERANCES:
        with torch.no_grad():
            reached = gap(float(tolerance))
        if reached <= wanted:
            break
    return float(tolerance), reached
