"""Batch after batch through one network, on the back end that was asked for or that proves best."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.lyapunov.jacobians.backends import (
    BACKENDS,
    candidate,
    is_cuda_fault,
    is_device_fault,
    triton_obstacle,
)
from orbitlib.lyapunov.jacobians.operators import Lineariser, Network, Unsupported
from orbitlib.lyapunov.measure.batches import batch_size, in_batches
from orbitlib.lyapunov.measure.estimates import estimate, estimate_only
from orbitlib.lyapunov.measure.optional import OPTIONAL, Columns
from orbitlib.lyapunov.measure.options import Options

EQUAL_WITHIN = 5e-3
"""Rows are equal if every ln σ agrees this closely."""

TRIAL_IMAGES = 32
"""`auto` tries Triton on this many, or on a whole batch if that is smaller."""

REPAYS_TUNING_SECONDS = 1000.0
"""A backlog this long repays the 100 s of tuning Triton's tiles, if that gains a tenth."""

_chosen_backends: WeakKeyDictionary[Network, str] = WeakKeyDictionary()
_log = logging.getLogger("orbitlib")


@contextmanager
def exact_float32() -> Iterator[None]:
    """No TF32 or autocast, which keep too few digits, and no inference mode, in which
    `torch.func` can return zeros."""
    backends: Any = torch.backends
    switches = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul]
    before = [switch.fp32_precision for switch in switches]
    try:
        # `cudnn.flags`, which a model may call, raises unless the old switch agrees with the new.
        backends.cudnn.allow_tf32 = False
        for switch in switches:
            switch.fp32_precision = "ieee"
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    finally:
        backends.cudnn.allow_tf32 = before[0] == "tf32"
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


def require_backend(name: str, device: torch.device) -> None:
    if name == "triton" and (obstacle := triton_obstacle(device)):
        raise InputError(f"The triton back end cannot run: {obstacle}. Use --backend torch.")


def joined(parts: list[Columns]) -> Columns:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class Evaluator:
    """`backend` names the one in use, which under `auto` may change at the first batch.

    Triton's tuned tiles are kept in the folder `tiles`, by default in the user's cache.
    """

    def __init__(self, network: Network, options: Options, tiles: Location | None = None) -> None:
        self.network, self.options, self._tiles = network, options, tiles
        self.backend = "torch"
        self._lineariser: Lineariser = network
        # By lineariser, the batch that running out of memory left.
        self._fitted: dict[int, int] = {}
        self._seconds_each: list[float] = []
        self._untried = None
        self._exact: Evaluator | None = None
        require_backend(options.backend, network.device)
        if options.backend != "auto" or network in _chosen_backends:
            self._use(_chosen_backends[network] if options.backend == "auto" else options.backend)
        elif options.top_k or options.entropy:  # a prediction alone would not repay the trial
            self._untried = candidate(network.device)

    def batch_size(self, values: int) -> int:
        """How many inputs of that many values each to compute together."""
        options = self.options
        return options.batch_size or batch_size(
            self.network, values, options.top_k, self._lineariser
        )

    def __call__(
        self, batch: Tensor, only: Sequence[str] | None = None, backlog: float = 0
    ) -> Columns:
        """All columns, or `only` some optional ones. `backlog` is about how many inputs are still
        to come."""
        if self._untried:
            # A short first batch is repeated, since its time would be that of the launches alone.
            size = min(TRIAL_IMAGES, self.batch_size(batch[0].numel()))
            self.try_backend(self._untried, batch[torch.arange(size) % len(batch)])
            _chosen_backends[self.network], self._untried = self.backend, None
        if self.backend == "triton":
            # The first batch's time is mostly compiling, so the faster of two is taken.
            seconds = backlog * min(self._seconds_each) if self._seconds_each[1:] else 0
            self._choose_tiles(tune=seconds > REPAYS_TUNING_SECONDS)
        started = perf_counter()
        columns = self._compute(self._lineariser, self.options, batch, only)
        self._seconds_each = [*self._seconds_each[-1:], (perf_counter() - started) / len(batch)]
        if len(unsure := self._unsure(columns)):
            _log.warning(
                "Some images left float16's range on the %s back end, and were computed again on "
                "torch.",
                self.backend,
            )
            again = self._compute(self.network, self.options, batch[unsure], only)
            for name, column in again.items():
                columns[name][unsure] = column
        for name in ("spectrum", "entropy"):
            if name in columns and self.network.dtype != torch.float64:
                self._resolve_in_float64(batch, columns, name)
        return columns

    def _resolve_in_float64(self, batch: Tensor, columns: Columns, lost: str) -> None:
        """Compute again the rows whose column `lost` float32 could not resolve. They stay NaN for
        a model that cannot run in float64."""
        is_finite = batch.reshape(len(batch), -1).isfinite().all(1).cpu()
        is_lost = columns[lost].reshape(len(batch), -1).isnan().any(1)
        if not len(rows := (is_lost & is_finite).nonzero()[:, 0]):
            return
        try:
            self._exact = self._exact or Evaluator(
                self.network.to(self.network.device, torch.float64),
                replace(self.options, backend="torch"),
            )
            found = self._exact(batch[rows], None if lost == "spectrum" else [lost])
        except (RuntimeError, TypeError) as error:
            if is_device_fault(error):
                raise
            return
        if lost == "spectrum":
            found["iterations"] += columns["iterations"][rows]
        for name, column in found.items():
            columns[name][rows] = column.to(columns[name].dtype)

    def try_backend(self, name: str, sample: Tensor) -> None:
        """Take the back end if it gives torch's rows on the sample sooner; else say why not."""
        try:
            self._use(name)
            fault = self._fault(sample) if self.backend == name else None
        except Exception as error:  # a compiler or a driver can raise anything
            if is_cuda_fault(error):  # torch would fail too, in this process
                raise
            fault = f"it failed ({type(error).__name__}: {str(error).strip()[:200]})"
        if fault:
            _log.warning("Using the torch back end instead of %s: %s.", name, fault)
            self._use("torch")

    def _fault(self, sample: Tensor) -> str | None:
        options = replace(self.options, top_k=max(self.options.top_k, 1), entropy=False)

        def timed(lineariser: Lineariser) -> tuple[Columns, float]:
            self._compute(lineariser, options, sample)  # the first call compiles
            started = perf_counter()
            return self._compute(lineariser, options, sample), perf_counter() - started

        (found, seconds), (truth, torch_seconds) = timed(self._lineariser), timed(self.network)
        gaps = (found["spectrum"] - truth["spectrum"]).abs() * self.network.depth
        if not (gap := float(gaps.max())) <= EQUAL_WITHIN:
            return f"its rows differ from torch's by {gap:.1g} in ln σ"
        if seconds >= torch_seconds:
            return f"it takes {seconds / torch_seconds:.1f} times as long"
        return None

    def _use(self, name: str) -> None:
        try:
            if name == "triton":
                if obstacle := triton_obstacle(self.network.device):
                    raise Unsupported(obstacle)
                self._choose_tiles(tune=False)
            with exact_float32():
                self._lineariser = BACKENDS[name].prepare(self.network, self.options.tolerance)
            self.backend = name
        except Unsupported as reason:
            _log.warning(
                "Using the torch back end: %s cannot serve this model, as %s.", name, reason
            )

    def _choose_tiles(self, tune: bool) -> None:
        from orbitlib.lyapunov.jacobians.fused import tiles  # this imports Triton

        tiles.choose(self.network.device, self._tiles, tune)

    def _compute(
        self,
        lineariser: Lineariser,
        options: Options,
        batch: Tensor,
        only: Sequence[str] | None = None,
    ) -> Columns:
        values = batch[0].numel()
        most = options.batch_size or batch_size(self.network, values, options.top_k, lineariser)
        most = min(most, self._fitted.get(id(lineariser), most))
        size = math.ceil(len(batch) / math.ceil(len(batch) / most))
        rounding = 0.0 if lineariser is self.network else BACKENDS[self.backend].rounding
        compute = partial(estimate, self.network, lineariser, options, rounding)
        if only or not options.top_k:
            which = (only or options.columns, options.seed, rounding)
            compute = partial(estimate_only, self.network, lineariser, *which)
        with exact_float32():
            parts = in_batches(compute, batch, size)
        if (fitted := len(next(iter(parts[0].values())))) < size:
            self._fitted[id(lineariser)] = fitted
        return joined(parts)

    def _unsure(self, columns: Columns) -> Tensor:
        """The rows that a rounding back end may have got wrong: those that are not finite, and
        those whose last singular value is lost in the rounding of the first."""
        if not (rounding := BACKENDS[self.backend].rounding):
            return torch.arange(0)
        growth = {"spectrum", "perturbation_exponent", "layer_growth", "layer_noise_growth"}
        names = columns.keys() & {*growth, "confidence", *OPTIONAL}
        is_unsure = ~torch.column_stack([columns[name] for name in names]).isfinite().all(1)
        if "spectrum" in columns:
            logs = columns["spectrum"] * self.network.depth
            is_unsure |= logs[:, -1] - logs[:, 0] < math.log(10 * rounding)
        return is_unsure.nonzero()[:, 0]
