"""Flows e^{t f} y of any field, with a time for each point."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchdiffeq import odeint

from orbitlib.errors import InputError, first_line
from orbitlib.manifold.orbit.integrate import simd

VectorField = Callable[[Tensor], Tensor]
"""Maps points (n, k) to velocities (n, k)."""


class TanhField(nn.Module):
    """A field outer · [y, 1, tanh(inner · [y, 1])], for which there is a C kernel."""

    outer: Tensor
    inner: Tensor


def checked_velocity(field: VectorField, points: Tensor) -> Tensor:
    """A user's field at `points`, or an error that says what a field must do."""
    remedy = f"It must map points (n, {points.shape[1]}) to finite velocities of the same shape."
    try:
        velocity = field(points)
    except RuntimeError as error:
        raise InputError(f"a field failed: {first_line(error)}. {remedy}") from error
    if velocity.shape != points.shape or not velocity.isfinite().all():
        raise InputError(f"a field gave shape {tuple(velocity.shape)}, or NaN. {remedy}")
    return velocity


def rk4(field: VectorField, start: Tensor, times: Tensor, steps: int) -> Tensor:
    """The classical Runge–Kutta method, in `steps` equal steps for each point."""
    here, stride = start, times[:, None] / steps
    half, sixth = stride / 2, stride / 6
    for _ in range(steps):
        first = field(here)
        second = field(here.addcmul(half, first))
        third = field(here.addcmul(half, second))
        fourth = field(here.addcmul(stride, third))
        here = here.addcmul(sixth, (first + fourth).add(second + third, alpha=2))
    return here


def dopri5(field: VectorField, start: Tensor, times: Tensor, tolerance: float) -> Tensor:
    """torchdiffeq's adaptive solver. It takes one time grid, so solve dy/ds = t f(y) on [0, 1]."""
    return odeint(
        lambda _, here: times[:, None] * field(here),
        start,
        start.new_tensor([0.0, 1.0]),
        rtol=tolerance,
        atol=tolerance,
        method="dopri5",
    )[1]


def flow(field: VectorField, start: Tensor, times: Tensor, steps: int) -> Tensor:
    """`rk4`, by the C kernel where that can take the field."""
    if isinstance(field, TanhField) and simd.accepts(field.outer, field.inner, start, times):
        return simd.Flow.apply(field.outer, field.inner, start, times, steps)
    return rk4(field, start, times, steps)


def flow_by_stride(field: VectorField, start: Tensor, times: Tensor, stride: float) -> Tensor:
    """`flow`, with each point taking only as many steps of at most `stride` as it needs."""
    steps = (times.abs() / stride).ceil().clamp(min=1).int()
    end = torch.empty_like(start)
    ranked, order = steps.sort(stable=True)
    counts, sizes = ranked.unique_consecutive(return_counts=True)
    for count, rows in zip(counts.tolist(), order.split(sizes.tolist()), strict=True):
        given = start.index_select(0, rows), times.index_select(0, rows)
        end.index_copy_(0, rows, flow(field, *given, count))
    return end


class AffineFlow:
    """The flow of Ay + u in closed form: y + (e^{tA} − 1) A⁻¹ (Ay + u), by A's eigenvectors."""

    def __init__(self, outer: Tensor, values: Tensor, vectors: Tensor) -> None:
        self._values, self._vectors = values.to(outer.device), vectors.to(outer.device)
        self._velocities = torch.linalg.solve(self._vectors, outer.to(self._vectors))

    @classmethod
    def of(cls, field: VectorField) -> AffineFlow | None:
        """None for a field that is not affine, or so near a shear that its eigenvectors merge."""
        if not isinstance(field, TanhField) or len(field.inner) or not field.outer.isfinite().all():
            return None
        values, vectors = torch.linalg.eig(field.outer.data[:, :-1].double().cpu())
        is_sound = torch.linalg.cond(vectors) < 1e7
        return cls(field.outer.data, values, vectors) if is_sound else None

    def __call__(self, start: Tensor, times: Tensor) -> Tensor:
        rates = nn.functional.pad(start, (0, 1), value=1.0).to(self._values) @ self._velocities.T
        exponents = times[:, None] * self._values
        growth = torch.where(self._values == 0, times[:, None], exponents.expm1() / self._values)
        return start + ((rates * growth) @ self._vectors.T).real.to(start)


class Curve:
    """One integral curve over [-reach, reach], solved once and then read off at any times."""

    def __init__(self, field: VectorField, start: Tensor, reach: float, knots: int) -> None:
        self.spacing, self.knots = reach / knots, knots
        strides = start.new_tensor([-self.spacing, self.spacing])
        pairs = [start.expand(2, -1)]
        for _ in range(knots):
            pairs.append(flow(field, pairs[-1], strides, 1))
        backward, forward = torch.stack(pairs).unbind(dim=1)
        points = torch.cat([backward[1:].flip(0), forward])
        slopes = field(points) * self.spacing
        rise, before, after = points.diff(dim=0), slopes[:-1], slopes[1:]
        # Cubic Hermite pieces, whose error is of the same order as Runge–Kutta's.
        self.powers = torch.stack(
            [points[:-1], before, 3 * rise - 2 * before - after, before + after - 2 * rise], dim=1
        )

    def __call__(self, times: Tensor) -> Tensor:
        position = times / self.spacing
        piece = position.floor().clamp(-self.knots, self.knots - 1)
        within = (position - piece)[:, None]
        powers = self.powers.index_select(0, piece.long() + self.knots)
        value = powers[:, 3]
        for power in (2, 1, 0):
            value = torch.addcmul(powers[:, power], value, within)
        return value
