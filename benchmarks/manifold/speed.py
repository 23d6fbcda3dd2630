"""A million reconstructions, against torchdiffeq's dopri5.

Both sides run the same fitted model in float32, with the same encoder. dopri5 gets
the loosest tolerance at which its flows are as accurate as ours, and its fastest batch size.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks.manifold.clouds import DIMS, available, cloud
from benchmarks.table import Row, fastest
from orbitlib.manifold import OrbitManifold
from orbitlib.manifold.orbit.model.reconstruction import Model

_CLOUDS = ("Swiss roll", "bunny")
_TOLERANCES = 10 ** -np.arange(1, 7.1, 0.25)
_PEER_BATCHES = (2048, 8192, 32_768, 131_072)


def rows(device: str, quick: bool) -> Iterator[Row]:
    """A row for each cloud. `quick` takes one cloud, and a fifth of the points."""
    for name in [name for name in _CLOUDS if name in available()][: 1 if quick else None]:
        points = cloud(name, 0)
        orbit = OrbitManifold(DIMS[name], device=device).fit(points)
        many = np.resize(points, (200_000 if quick else 1_000_000, points.shape[1]))
        yield reconstruction_row(name, orbit, many)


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
