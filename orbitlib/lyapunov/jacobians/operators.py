"""What the solver and the estimates need to know about a network."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor


class Operator(Protocol):
    """A batch of linear maps, one to a row. Vectors are flat: (batch, n) in, (batch, m) out."""

    def apply(self, v: Tensor) -> Tensor:
        """J·v."""

    def transpose(self, u: Tensor) -> Tensor:
        """Jᵀ·u."""

    def select(self, rows: Tensor) -> Operator:
        """The maps of those rows alone."""


@runtime_checkable
class Traceable(Protocol):
    def trace(self, v: Tensor) -> tuple[Tensor, Tensor]:
        """A Jacobian's `apply(v)` and `block_norms(v)`, in one pass."""


class Jacobian(Operator, Traceable, Protocol):
    """A network's Jacobian at each input of a batch."""

    def flatten(self, direction: Tensor) -> Tensor:
        """A direction shaped like the inputs, in the order that `apply` takes."""

    def unflatten(self, v: Tensor) -> Tensor:
        """The inverse of `flatten`."""

    def pull_logits(self, u: Tensor) -> Tensor:
        """The gradient of ⟨u, logits⟩, wherever the Jacobian itself ends."""

    def block_norms(self, v: Tensor) -> Tensor:
        """The norm of the tangent v after each block: (batch, blocks)."""

    def select(self, rows: Tensor) -> Jacobian: ...

    def reduced(self, dtype: torch.dtype) -> Operator | None:
        """The same maps computed in a shorter float type, if this Jacobian has such a form."""


@dataclass(frozen=True)
class Trajectory:
    """One forward pass. `output` is the state that the Jacobian leads to.

    If it `is_multi_label`, each logit answers a question of its own, and they do not compete.
    `names` are those of the `blocks`, and `returned` is where the whole pass ended.
    """

    blocks: list[Tensor]
    output: Tensor
    features: Tensor | None
    logits: Tensor | None
    is_multi_label: bool = False
    names: tuple[str, ...] = ()
    returned: Tensor | None = None

    @classmethod
    def joined(cls, parts: list[Trajectory]) -> Trajectory:
        """That of a batch, from those of its inputs."""

        def whole(name: str) -> Any:
            states = [getattr(part, name) for part in parts]
            return None if states[0] is None else torch.cat(states)

        blocks = [torch.cat(states) for states in zip(*(p.blocks for p in parts), strict=True)]
        output, features, logits = map(whole, ("output", "features", "logits"))
        return cls(blocks, output, features, logits, parts[0].is_multi_label, parts[0].names)


class Lineariser(Protocol):
    """What a back end makes of a network."""

    @property
    def bytes_per_value(self) -> int:
        """About how much memory a Jacobian needs in float32, for each value of its input."""

    def linearise(self, inputs: Tensor) -> tuple[Trajectory, Jacobian]:
        """The Jacobian at the inputs. The trajectory's `blocks` may be left empty."""


class Unsupported(Exception):
    """A back end cannot serve a network. The message is the reason."""


class Network(Lineariser, Protocol):
    """A model, ready to be differentiated. It is its own lineariser on the torch back end."""

    @property
    def depth(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def deviations(self) -> tuple[float, ...] | None:
        """What each channel of the input was divided by, if that is known."""

    def to(self, device: torch.device, dtype: torch.dtype) -> Network:
        """This network, or a copy of it, on that device and in that float type."""

    def trajectory(self, inputs: Tensor) -> Trajectory:
        """The state after each block."""

    def block_names(self, inputs: Tensor) -> tuple[str, ...]:
        """The name of each of those states."""


def norms(states: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The Euclidean norm of each entry of a batch, summed in `dtype`.

    Squares leave a float type's range long before the entries of a deep product do. So float32
    entries that may be extreme are summed in float64, and float64 ones are scaled first.
    """
    axes = tuple(range(1, states.ndim))
    if states.dtype != torch.float64 or not states.numel():
        return torch.linalg.vector_norm(states, dim=axes, dtype=dtype)
    largest = states.abs().amax(axes, keepdim=True).clamp(1e-300, 1e300)
    return torch.linalg.vector_norm(states / largest, dim=axes) * largest.flatten()
