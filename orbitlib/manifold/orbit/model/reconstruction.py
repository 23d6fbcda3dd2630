"""The reconstruction map G = g ∘ a in the input's units: NumPy in, NumPy out, in batches."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor, nn

from orbitlib.manifold.archive import nested, within
from orbitlib.manifold.frame import Frame, distances
from orbitlib.manifold.orbit.integrate.flows import AffineFlow, Curve, flow_by_stride
from orbitlib.manifold.orbit.model.decoder import Decoder, project
from orbitlib.manifold.orbit.model.encoder import Encoder
from orbitlib.manifold.orbit.model.fields import Field
from orbitlib.manifold.stream import in_batches

_BATCH_VALUES = 2**21
_BATCH_POINTS = 2**16
_FARTHEST = 1e12
_TREE_AXES = 8
_NEGLIGIBLE = 3e-4
"""A point this near, in working units, is within the integrator's own error and is left there."""
_ADAPTIVE_TOLERANCE = 1e-7
_REFERENCE_TOLERANCE = 1e-9


class Reconstruction(ABC):
    """A decoder in a frame, with some way to find a point's times."""

    frame: Frame
    decoder: Decoder
    landmarks: np.ndarray | None

    @property
    @abstractmethod
    def limits(self) -> tuple[Tensor, Tensor]:
        """T₀ and T₁ of each flow: they hold zero and every time that the encoder can return."""

    @property
    def periods(self) -> np.ndarray:
        """The time in which each flow carries the cloud once round, or NaN."""
        return np.full(len(self.decoder.fields), np.nan)

    @abstractmethod
    def encode(self, points: np.ndarray, refine: bool | None = False) -> np.ndarray:
        """The times of points."""

    @abstractmethod
    def flows(self, times: Tensor) -> Tensor:
        """Working points at times within the limits."""

    @abstractmethod
    def arrays(self) -> dict[str, np.ndarray]:
        """What is saved of it."""

    def shortened(self, share: float) -> Self:
        """The same model, integrated with this share of its strides, if it has any."""
        return self

    @cached_property
    def precise(self) -> Decoder:
        """The decoder in float64."""
        return copy.deepcopy(self.decoder).double().requires_grad_(False)

    def tensor(self, values: np.ndarray) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.decoder.origin.device)

    def allowed(self, times: np.ndarray) -> Tensor:
        """The nearest times within the limits."""
        return self.tensor(times).clamp(*self.limits)

    @torch.no_grad()
    def decode(self, times: np.ndarray, integrator: str = "rk4") -> np.ndarray:
        def batch(rows: np.ndarray) -> np.ndarray:
            clamped = self.allowed(rows)
            if integrator == "dopri5":
                working = self.precise.adaptive(clamped.double(), _ADAPTIVE_TOLERANCE)
            else:
                working = self.flows(clamped)
            return self.frame.lift(working.double().cpu().numpy())

        return self._in_batches(batch, times)

    def errors(
        self, points: np.ndarray, refine: bool | None = False, integrator: str = "rk4"
    ) -> np.ndarray:
        """|x − G(x)| for each point."""
        return self._in_batches(
            lambda rows: distances(rows, self.decode(self.encode(rows, refine), integrator)), points
        )

    def tangents(self, times: np.ndarray) -> np.ndarray:
        """∂g/∂t (n, m, k), in working coordinates."""

        def batch(rows: np.ndarray) -> np.ndarray:
            clamped = self.allowed(rows).double()
            return self.precise.linearise(clamped)[1].nan_to_num(0.0, 0.0, 0.0).cpu().numpy()

        return self._in_batches(batch, times)

    def rough_tangents(self, times: np.ndarray) -> np.ndarray:
        """The same to three digits, where that is quicker."""
        return self.tangents(times)

    @torch.no_grad()
    def reference(self, times: np.ndarray) -> np.ndarray:
        """`decode` by a tight float64 torchdiffeq solve."""
        working = self.precise.adaptive(self.tensor(times).double(), _REFERENCE_TOLERANCE)
        return self.frame.lift(working.cpu().numpy())

    def _in_batches(
        self, function: Callable[[np.ndarray], np.ndarray], rows: np.ndarray
    ) -> np.ndarray:
        size = max(1, min(_BATCH_POINTS, _BATCH_VALUES // len(self.frame.centre)))
        return in_batches(function, size, rows)


@dataclass(frozen=True, eq=False)
class Model(Reconstruction):
    """A frame, an encoder and a decoder, none of which changes once it is in a model."""

    frame: Frame
    encoder: Encoder
    decoder: Decoder
    strides: tuple[float, ...]
    """The longest Runge–Kutta step of each flow."""
    landmarks: np.ndarray | None = None
    """The training points' times. No point ends farther off than the nearest of their places."""
    refines: bool = False
    """Whether times are refined when the user has not said."""

    @classmethod
    def of(cls, frame: Frame, encoder: Encoder, decoder: Decoder, times: Tensor) -> Model:
        """The model whose strides are those that the decoder's steps make over `times`."""
        reach = times.abs().amax(dim=0).clamp(min=1e-3).tolist()
        strides = tuple(time / steps for time, steps in zip(reach, decoder.steps, strict=True))
        return cls(frame, encoder, decoder, strides)

    def shortened(self, share: float) -> Model:
        return replace(self, strides=tuple(share * stride for stride in self.strides))

    @cached_property
    def limits(self) -> tuple[Tensor, Tensor]:
        low, high = self.encoder.low.amin(dim=0), self.encoder.high.amax(dim=0)
        return low.clamp(max=0), high.clamp(min=0)

    @cached_property
    def _first_flow(self) -> Curve:
        """The first flow's curve, solved once with short steps, since every point follows it."""
        reach = max(-float(self.limits[0][0]), float(self.limits[1][0]), 1e-3)
        knots = int(np.clip(np.ceil(3 * reach / self.strides[0]), 1, 1024))
        return Curve(self.decoder.fields[0], self.decoder.origin.data, reach, knots)

    @cached_property
    def _closed_forms(self) -> list[AffineFlow | None]:
        return [AffineFlow.of(field) for field in self.decoder.fields]

    @cached_property
    def precise(self) -> Decoder:
        """The decoder in float64, with steps enough for any times within the limits."""
        decoder = super().precise
        reaches = torch.maximum(-self.limits[0], self.limits[1]).tolist()
        decoder.steps = [
            1 + int(reach / stride) for reach, stride in zip(reaches, self.strides, strict=True)
        ]
        return decoder

    @cached_property
    def _landmarks(self) -> tuple[Tensor, Tensor, KDTree]:
        assert self.landmarks is not None
        times = self.tensor(self.landmarks)
        places = self.flows(times)
        return times, places, KDTree(places[:, :_TREE_AXES].cpu().numpy())

    @torch.no_grad()
    def encode(self, points: np.ndarray, refine: bool | None = False) -> np.ndarray:
        refine = self.refines if refine is None else refine

        def batch(rows: np.ndarray) -> np.ndarray:
            working = self.tensor(self.frame.lower(rows))
            times = torch.cat([self.encoder(some) for some in working.split(8192)])
            if refine or self.landmarks is not None:
                errors = (working - self.flows(times)).norm(dim=1)
                far = (errors > (0 if self.landmarks is None else _NEGLIGIBLE)).nonzero()[:, 0]
                times[far] = self._improved(working[far], times[far], errors[far], refine)
            return times.double().cpu().numpy()

        return self._in_batches(batch, points)

    def _improved(self, points: Tensor, times: Tensor, errors: Tensor, refine: bool) -> Tensor:
        if self.landmarks is not None and len(points):
            known, places, tree = self._landmarks
            if places.shape[1] <= _TREE_AXES:
                closest = torch.as_tensor(tree.query(points.cpu().numpy())[1], device=points.device)
            else:
                closest = torch.cat([torch.cdist(b, places).argmin(1) for b in points.split(256)])
            gaps = (points - places[closest]).norm(dim=1)
            times = torch.where((gaps < errors)[:, None], known[closest], times)
            errors = torch.minimum(gaps, errors)
        if not (refine and len(points)):
            return times
        better, _ = project(self.decoder, points, times, 4, self.limits)
        # The search integrates with other steps than `decode`, so `decode` judges the result.
        return torch.where(
            ((points - self.flows(better)).norm(dim=1) < errors)[:, None], better, times
        )

    def with_landmarks(self, train: np.ndarray) -> Model:
        """Keep the times of the training points. An encoder's cell can hold a jump in the times,
        and send a point far off; the nearest landmark then gives it a better start."""
        found = self
        for _ in range(2):  # the second pass mends the landmarks that the encoder misplaced
            found = replace(self, landmarks=found.encode(train, True).astype(np.float32))
        return found

    @torch.no_grad()
    def rough_tangents(self, times: np.ndarray) -> np.ndarray:
        def batch(rows: np.ndarray) -> np.ndarray:
            clamped = self.allowed(rows)
            return self.decoder.linearise(clamped, self._first_flow(clamped[:, 0]))[1].cpu().numpy()

        return self._in_batches(batch, times)

    def flows(self, times: Tensor) -> Tensor:
        """Working points at times within the limits, each taking only the steps that it needs."""
        here = self.decoder.origin.data.expand(len(times), -1)
        for index, (field, column) in enumerate(zip(self.decoder.fields, times.T, strict=True)):
            if exact := self._closed_forms[index]:
                here = exact(here, column)
            elif index == 0:
                here = self._first_flow(column)
            else:
                here = flow_by_stride(field, here, column, self.strides[index])
        # Far from the data a field may grow exponentially, past what float32 holds.
        return here.nan_to_num(_FARTHEST).clamp(-_FARTHEST, _FARTHEST)

    def arrays(self) -> dict[str, np.ndarray]:
        """Everything that `from_arrays` needs, but the fields' family."""
        arrays = nested("frame", vars(self.frame))
        for name, module in (("encoder", self.encoder), ("decoder", self.decoder)):
            state = {key: value.cpu().numpy() for key, value in module.state_dict().items()}
            arrays |= nested(name, state)
        arrays |= {} if self.landmarks is None else {"landmarks": self.landmarks}
        arrays |= {"refines": np.ones(1)} if self.refines else {}
        return arrays | {"steps": np.array(self.decoder.steps), "strides": np.array(self.strides)}

    @classmethod
    def from_arrays(
        cls,
        arrays: dict[str, np.ndarray],
        family: str,
        modules: Sequence[nn.Module],
        device: torch.device,
    ) -> Model:
        """Rebuild a model. A user's own `modules` are copied and given the saved weights."""

        def tensors(prefix: str) -> dict[str, Tensor]:
            return {k: torch.tensor(v, device=device) for k, v in within(prefix, arrays).items()}

        fields: list[nn.Module] = []
        for index in range(len(arrays["steps"])):
            state = tensors(f"decoder.fields.{index}")
            if modules:
                fields.append(copy.deepcopy(modules[index]).float().to(device).eval())
                fields[-1].load_state_dict(state)
            else:
                fields.append(Field(family, **state))
        origin = torch.tensor(arrays["decoder.origin"], device=device)
        return cls(
            Frame(**within("frame", arrays)),
            Encoder(**tensors("encoder")),
            Decoder(origin, fields, arrays["steps"].tolist()),
            tuple(arrays["strides"].tolist()),
            arrays.get("landmarks"),
            "refines" in arrays,
        )
