"""The start that finds rings, arcs, tori and cylinders as orbits of commuting affine fields."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from orbitlib.manifold.frame import Frame, lengths_of
from orbitlib.manifold.neighbours import Neighbours
from orbitlib.manifold.orbit.fit.cycles import Skeleton
from orbitlib.manifold.orbit.fit.harmonics import (
    Sample,
    Series,
    first_series,
    fit_series,
    located,
    refitted,
)
from orbitlib.manifold.orbit.fit.isometry import ISOMETRIC, distortion
from orbitlib.manifold.orbit.fit.refine import LeadingAxes
from orbitlib.manifold.orbit.fit.residuals import Residuals
from orbitlib.manifold.orbit.fit.training import SEARCHED_AXES, Training
from orbitlib.manifold.orbit.model.waves import AffineModel, Waves, states_at
from orbitlib.manifold.splits import distinct_rows

_POINTS = 3000
"""For each flow, in the search. The amplitudes are then regressed on `_LAST_POINTS`."""
_LAST_POINTS = 24_000
_WIDEST_GAP = 0.1
"""The share of a turn without points that a closed flow may bridge."""
_CLEARLY = 0.05
"""What an orbit with fewer loops must gain, beyond chance."""
_OUTLINE_AXES = {1: (6, 4, 2), 2: (8,), 3: (12,)}


@torch.no_grad()
def affine_orbit(training: Training, generator: np.random.Generator) -> AffineModel | None:
    """The best affine orbit, if the options allow one.

    In few axes it must be closed, since fields in those axes themselves follow an open shape. An
    open one must also be well ahead of PCA, since enough waves gain a little on any cloud.
    """
    data, dim, options = training.data, training.dim, training.options
    is_allowed = options.contains_pca and options.family != "constant" and options.encoder == "mlp"
    if dim > 3 or not is_allowed:
        return None
    must_close = LeadingAxes(training).hold_the_shape or training.is_shapeless(0.9)
    points = data.draw(_POINTS * dim, generator).cpu()[:, :SEARCHED_AXES]
    points = _without_strays(points[np.sort(distinct_rows(points.numpy()))])
    if len(points) < 16 * dim:
        return None
    frame, held_out = data.frame.leading(SEARCHED_AXES), data.validation[:1000]
    given = (frame.lower(held_out), frame.height(held_out))
    sample = Sample(points.double(), *map(torch.as_tensor, given))
    best = _best_fit(sample, training, must_close)
    if best is None:
        return None
    if not best.is_closed.any() and (must_close or best.left.error > 0.85 * training.planes.flat):
        return None
    many = data.draw(_LAST_POINTS, generator).cpu().double()
    last = refitted(many, located(many[:, :SEARCHED_AXES], best.series))
    return _model(data.frame, last.waves, best.series.angles, best.is_closed, options.device)


def _without_strays(points: Tensor) -> Tensor:
    """The points but those whose neighbours are far more crowded than they are."""
    gaps, near = map(torch.as_tensor, Neighbours(points.numpy()).query(points.numpy(), 9))
    reaches = gaps[:, -1]
    return points[reaches <= 3 * reaches[near].median(dim=1).values.clamp(min=reaches.median())]


class _Fit(NamedTuple):
    series: Series
    left: Residuals
    is_closed: np.ndarray

    def replaces(self, other: _Fit | None, chance: float) -> bool:
        """Whether it is clearly closer than an earlier fit, or alone in keeping distances."""
        if other is None or (gain := self.left.gain_over(other.left)) > _CLEARLY + chance:
            return True
        own, others = (distortion(fit.series.waves, fit.series.angles) for fit in (self, other))
        return gain > -chance and own < min(ISOMETRIC, 0.6 * others - 0.003)


def _best_fit(sample: Sample, training: Training, must_close: bool) -> _Fit | None:
    """The best of the ways in which the flows may go round the cloud's loops, the most first."""
    dim = training.dim
    # A curve's cells are fine enough for chords, and so are those of a shape in few axes.
    skeleton = Skeleton.by_chords if dim == 1 or must_close else Skeleton.by_paths
    whole = skeleton(sample.points.float(), dim)
    best: _Fit | None = None
    if len(whole.loops) < dim and (whole.loops or not must_close):
        best = _fit_by_outline(sample, training, len(whole.loops))
    for count in reversed(range(len(whole.loops) + 1)):
        loops = whole.loops[:count]
        if loops or best or not must_close:
            fit = _fit(sample, training, torch.as_tensor(whole.angles(loops)), count)
            best = fit if fit and fit.replaces(best, sample.chance) else best
        # A loop that closes across a gap may be two ends that only pass each other.
        is_plain = all(loop.birth < 2.5 * whole.spacing for loop in loops)
        if best and is_plain and (best.left.error < training.planes.local or best.left.is_noise):
            break
    return best


def _fit(sample: Sample, training: Training, angles: Tensor, loops: int) -> _Fit | None:
    """The fit from first angles, of which the first `loops` must go round."""
    series = first_series(sample.points, angles)
    if not all(_goes_round(series, flow, 0.5) for flow in range(loops)):
        return None
    series, left = fit_series(sample, series, 2 * training.planes.local, training.budget)
    # The other times may now turn with this one, and then only their middle has points all round.
    is_closed = [flow < loops and _goes_round(series, flow, 0.1) for flow in range(training.dim)]
    fit = _Fit(series, left, np.array(is_closed))
    if is_closed == [True] and (doubled := _twice_round(sample.points, fit)) is not None:
        longer = _fit(sample, training, doubled, 1)
        return longer if longer and longer.left.gain_over(left) > _CLEARLY + sample.chance else fit
    return fit


def _fit_by_outline(sample: Sample, training: Training, known: int) -> _Fit | None:
    """A fit round more than the `known` loops, which only the widest axes show.

    In many axes, fine detail sets all but the nearest points equally far apart, and hides the way
    across a gap. A thin circle hides within the cells, until its axes are stretched. Few axes may
    also fold an open shape into a loop, so the fit counts only if its flows keep distances.
    """
    points, dim = sample.points.float(), training.dim
    for count in sorted({min(n, points.shape[1]) for n in _OUTLINE_AXES[dim]}, reverse=True):
        variances, axes = points.var(dim=0).topk(count)
        stretched = points[:, axes] / (variances + 0.02 * variances[0]).sqrt()
        outline = Skeleton.by_chords(stretched, dim)
        if len(loops := outline.loops) > known:
            fit = _fit(sample, training, torch.as_tensor(outline.angles(loops)), len(loops))
            if fit and distortion(fit.series.waves, fit.series.angles) < ISOMETRIC:
                return fit
    return None


def _twice_round(points: Tensor, fit: _Fit) -> Tensor | None:
    """Angles on a ring twice as long, if the points lie in two strands that change places.

    Something that is nearly the same after half a turn has two strands, too close for the cells.
    """
    if fit.left.directions > 3 or fit.left.agreement > 0.5:
        return None
    angles = fit.series.angles % (2 * np.pi)
    gaps = torch.nn.functional.normalize(points - fit.series.waves(angles), dim=1).numpy()
    order, sides = angles[:, 0].argsort().numpy(), np.zeros(len(gaps))
    strand = gaps[order[0]]
    for row in order:
        sides[row] = np.copysign(1, gaps[row] @ strand)
        strand = 0.8 * strand + sides[row] * gaps[row]
    if strand @ (sides[order[:5]] @ gaps[order[:5]]) > 0:
        return None
    return angles / 2 + np.pi * torch.as_tensor(sides < 0)[:, None]


def is_final(training: Training, model: AffineModel) -> bool:
    """Whether learnt fields have little to gain: it is closed and leaves only noise, or is as
    close as local PCA. In many axes they stay well behind local PCA, so there it need only be near.
    """
    data = training.data

    def places(points: np.ndarray) -> np.ndarray:
        return model.decode(model.encode(points))

    lengths = lengths_of((data.validation - places(data.validation)) / data.frame.scale)
    near = 1.02 if LeadingAxes(training).hold_the_shape else 1.25
    if lengths.mean() < near * training.planes.local:
        return True
    if not model.is_closed.any() or lengths.mean() > 0.5 * training.planes.flat:
        return False
    train = data.train[:2048]
    points, nearest = (torch.as_tensor(data.frame.lower(rows)) for rows in (train, places(train)))
    return Residuals.of(points, nearest, training.dim, torch.as_tensor(lengths)).is_noise


def _goes_round(series: Series, flow: int, share: float) -> bool:
    """Whether points lie all round this flow's circles, at a `share` of the other flows' times."""
    angles = series.angles[series.weights > 0.2].numpy()
    others = np.exp(1j * np.delete(angles, flow, axis=1))
    size = min(max(150, len(angles) // 16), len(angles) // 3) if others.size else len(angles)
    widest = []
    for place in others[:40]:
        near = np.linalg.norm(others - place, axis=1).argsort()[:size]
        circle = np.sort(angles[near, flow] / (2 * np.pi) % 1)
        widest.append(np.diff(circle, append=circle[0] + 1).max())
    return bool(np.quantile(widest, share) < _WIDEST_GAP)


def _model(
    frame: Frame, waves: Waves, angles: Tensor, is_closed: np.ndarray, device: torch.device
) -> AffineModel:
    """The waves on the axes that they span, at unit speed, from an origin amid the points."""
    angles = _from_widest_gap(angles)
    closed = torch.as_tensor(is_closed)
    low, high = angles.aminmax(dim=0)
    origin = angles[(angles - (low + high) / 2).norm(dim=1).argmin()]
    # New points fall a little beyond the last ones.
    margin = 4 * (high - low) / len(angles) ** (1 / len(low)) / len(low) ** 2
    ranges = torch.stack([low - margin, high + margin]) - origin
    ranges[:, closed] = ranges.new_tensor([[-np.pi], [np.pi]])
    angles = (angles - origin - ranges[0]) % (2 * np.pi) + ranges[0]

    # Each wave's amplitudes turn by its phase at the new origin.
    cos, sin = states_at(origin[None], waves.frequencies).T.chunk(2)
    even, odd = waves.amplitudes.chunk(2)
    rows = torch.cat([cos * even + sin * odd, cos * odd - sin * even, waves.level[None]])
    if len(rows) < rows.shape[1]:
        axes = torch.linalg.qr(rows.T)[0]
        frame, rows = Frame(frame.centre, frame.scale, axes.T.numpy() @ frame.basis), rows @ axes
    speeds = waves.linearise(origin + angles[:1000])[1].norm(dim=2).mean(dim=0).clamp(min=1e-6)
    decoder = Waves(waves.frequencies / speeds, rows[:-1], rows[-1]).to(device, torch.float32)
    times = (angles * speeds).float().numpy()
    return AffineModel(frame, decoder, times, (ranges * speeds).numpy(), is_closed)


def _from_widest_gap(angles: Tensor) -> Tensor:
    """The same angles, each column within the one turn that begins after its widest gap."""
    circles = (angles % (2 * np.pi)).sort(dim=0).values
    gaps = circles.diff(dim=0, prepend=circles[-1:] - 2 * np.pi)
    cuts = (circles - gaps / 2).gather(0, gaps.argmax(dim=0, keepdim=True))
    return (angles - cuts) % (2 * np.pi) + cuts
