"""The Jacobian of any `torch.nn.Module`, by `torch.func`. It is also the frozen Jacobian's twin."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from orbitlib.errors import InputError
from orbitlib.lyapunov.operators import Trajectory, norms


@contextmanager
def _differentiable(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, without the fused attention kernels, which have no forward derivative."""
    modes = {part: part.training for part in model.modules()}
    fused = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        torch.backends.mha.set_fastpath_enabled(False)
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)
        for part, training in modes.items():
            part.training = training


@dataclass(frozen=True)
class GeneralNetwork:
    """`blocks` names the submodules whose outputs are the states along the way.

    The Jacobian leads to the last of them if `to_last_block`, else to the model's output.
    """

    model: nn.Module
    blocks: tuple[str, ...]
    to_last_block: bool
    has_logits: bool
    depth: int
    device: torch.device
    dtype: torch.dtype

    def to(self, device: torch.device, dtype: torch.dtype) -> GeneralNetwork:
        if (device, dtype) == (self.device, self.dtype):
            return self
        model = copy.deepcopy(self.model).to(device, dtype)
        return replace(self, model=model, device=device, dtype=dtype)

    def trajectory(self, inputs: Tensor) -> Trajectory:
        states: list[Tensor] = []
        pooled: list[Tensor] = []

        def record(module: nn.Module, arguments: object, state: object) -> None:
            if isinstance(state, Tensor):
                states.append(state.clone())  # a later in-place ReLU would change the original

        with _differentiable(self.model), ExitStack() as hooks:
            for block in {self.model.get_submodule(name) for name in self.blocks}:
                hooks.enter_context(block.register_forward_hook(record))
            if head := self._head():
                hooks.enter_context(head.register_forward_pre_hook(lambda _, x: pooled.extend(x)))
            result = self.model(inputs.clone())
        result = getattr(result, "logits", result)
        if not isinstance(result, Tensor):
            raise InputError(
                f"{type(self.model).__name__} returns a {type(result).__name__}. "
                "Wrap it in a module that returns the one tensor to differentiate."
            )
        return Trajectory(
            blocks=states or [result],
            output=states[-1] if self.to_last_block else result,
            features=(pooled[-1] if pooled else result).reshape(len(inputs), -1),
            logits=result if self.has_logits and result.ndim == 2 else None,
        )

    def _head(self) -> nn.Module | None:
        """The layer whose input is the feature vector."""
        if isinstance(fc := getattr(self.model, "fc", None), nn.Module):
            return fc
        linear = [part for part in self.model.modules() if isinstance(part, nn.Linear)]
        return linear[-1] if linear and self.has_logits else None

    def linearise(self, inputs: Tensor) -> tuple[Trajectory, GeneralJacobian]:
        return replace(self.trajectory(inputs), blocks=[]), GeneralJacobian(self, inputs)


class GeneralJacobian:
    def __init__(self, network: GeneralNetwork, inputs: Tensor) -> None:
        self._network, self._inputs = network, inputs
        _, self._pull_back = torch.func.vjp(self._output, inputs)[:2]

    def _output(self, inputs: Tensor) -> Tensor:
        return self._network.trajectory(inputs).output.reshape(len(inputs), -1)

    def flatten(self, direction: Tensor) -> Tensor:
        return direction.reshape(len(direction), -1)

    def unflatten(self, v: Tensor) -> Tensor:
        return v.reshape(self._inputs.shape)

    def apply(self, v: Tensor) -> Tensor:
        return torch.func.jvp(self._output, (self._inputs,), (self.unflatten(v).clone(),))[1]

    def transpose(self, u: Tensor) -> Tensor:
        return self.flatten(self._pull_back(u)[0])

    def select(self, rows: Tensor) -> GeneralJacobian:
        return GeneralJacobian(self._network, self._inputs[rows])

    def block_norms(self, v: Tensor) -> Tensor:
        tangents = torch.func.jvp(
            lambda x: self._network.trajectory(x).blocks,
            (self._inputs,),
            (self.unflatten(v).clone(),),
        )[1]
        return torch.stack([norms(self.flatten(tangent)) for tangent in tangents], 1)

    def reduced(self, dtype: torch.dtype) -> None:
        return None
