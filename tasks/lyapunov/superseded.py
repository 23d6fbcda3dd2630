"""Which stored numbers of a network must not be reused, although its settings are the same.

Stores may hold rows that took a model's first output for its logits, the input of its last linear
layer for its features, and its images in batches.
"""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor, nn

from orbitlib.lyapunov.jacobians.general import GeneralNetwork
from orbitlib.lyapunov.jacobians.operators import Network
from orbitlib.lyapunov.jacobians.taps import first_tensor, on_output


def superseded(network: Network, blank: Tensor) -> tuple[bool, bool]:
    """Whether such rows differ from this network's, and whether their features do."""
    if not isinstance(network, GeneralNetwork) or network.logits is not None:
        return False, False
    model, fc = network.model, getattr(network.model, "fc", None)
    has_logits = not (isinstance(fc, nn.Identity) or getattr(model, "headless", False))
    linear = [part for part in model.modules() if has_logits and isinstance(part, nn.Linear)]
    returned: list[object] = []
    taken: list[Tensor] = []
    noise = torch.randn(blank.shape, generator=torch.Generator().manual_seed(0))
    with contextlib.ExitStack() as hooks, torch.no_grad():
        hooks.enter_context(on_output(model, returned.append))
        for head in [fc] if isinstance(fc, nn.Module) else linear[-1:]:
            hooks.enter_context(head.register_forward_pre_hook(lambda _, x: taken.extend(x)))
        try:
            found = network.trajectory(noise.to(network.device, network.dtype))
        except (RuntimeError, AssertionError):  # `Method.check` names the cause
            return False, False
    result = first_tensor(returned[-1])
    logits = result if has_logits and result is not None and result.ndim == 2 else None
    # A backbone that is pooled by its classifier's code is stored with its unpooled state.
    is_unpooled = not has_logits and hasattr(model, "base_model_prefix")
    return (
        network.takes_each_alone or _differ(logits, found.logits),
        is_unpooled or _differ(taken[-1] if taken else result, found.features),
    )


def _differ(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is not second
    return not torch.equal(first.flatten().nan_to_num(), second.flatten().nan_to_num())
