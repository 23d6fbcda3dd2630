"""A Lyapunov job's network, with each set of weights that it is to be computed under."""

from __future__ import annotations

import contextlib
import io
import logging
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from orbitlib.errors import InputError, OrbitError, first_line
from orbitlib.files.locations import Location
from orbitlib.files.patterns import fixed_folder, is_pattern
from orbitlib.lyapunov import METHOD_VERSION
from orbitlib.lyapunov.jacobians.operators import Network
from orbitlib.lyapunov.measure.evaluator import require_backend
from orbitlib.lyapunov.measure.method import Method
from orbitlib.lyapunov.measure.optional import require_logits
from orbitlib.lyapunov.models import load_model
from orbitlib.lyapunov.models.class_names import ClassNames
from orbitlib.lyapunov.models.factories import own_recipe
from orbitlib.lyapunov.models.loading import Diverged
from orbitlib.lyapunov.models.networks import as_network
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.lyapunov.models.series import Checkpoint, list_checkpoints
from orbitlib.settings import fingerprint
from orbitlib.store.layout import Run
from orbitlib.store.reuse.image_rows import RowSpec
from tasks.cluster.progress import time_limited
from tasks.lyapunov.settings import LyapunovJob, ModelSettings

_OF_EXPORT = ("train", "eval", "meta", "range_constraints", "_tracer_cls")
"""What `torch.export` leaves on a module that does not pickle, and that no pass needs."""
_log = logging.getLogger("orbitlib")


class CheckpointSkipped(OrbitError):
    """It does not fit the model, or a training script replaced it after it was listed."""


@dataclass(frozen=True)
class Weights:
    """`load` gives the network, and is called only if there is something to compute."""

    method: Method
    rows: RowSpec
    blocks: tuple[str, ...]
    load: Callable[[], Network]
    checkpoint: Checkpoint | None = None


def pickled(network: Network, name: str) -> bytes:
    """For the workers, with the user's own classes in it."""
    from ray.cloudpickle import CloudPickler

    class Pickler(CloudPickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, torch.jit.ScriptModule):  # it has a format of its own
                torch.jit.save(part, saved := io.BytesIO())
                return torch.jit.load, (io.BytesIO(saved.getvalue()),)
            if type(part).__name__ == "GuardsFn":  # an export's checks, which the trial has passed
                return type(part), ()
            if isinstance(part, torch.fx.GraphModule):
                rebuild, (state, imports) = part.__reduce__()
                return rebuild, ({k: v for k, v in state.items() if k not in _OF_EXPORT}, imports)
            return super().reducer_override(part)

    try:
        Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(network)
    except Exception as error:  # each object refuses in its own way
        raise InputError(
            f"{name} cannot be sent to the workers ({first_line(error)}). Let the factory remove "
            "what does not pickle, such as a lock, a logger's connection or an open file."
        ) from None
    return file.getvalue()


def fingerprint_of(done: Sequence[Weights]) -> str:
    names = [weights.rows.fingerprint for weights in done]
    return fingerprint(names) if done[0].checkpoint else names[0]


def resolved_by(done: Sequence[Weights]) -> dict[str, Any]:
    """What the run records of its model, besides the job's own settings."""
    series = [
        asdict(weights.checkpoint) | {"fingerprint": weights.rows.fingerprint}
        for weights in done
        if weights.checkpoint
    ]
    return done[-1].method.resolved | ({"checkpoints": series} if series else {})


@contextlib.contextmanager
def _warnings_logged() -> Iterator[None]:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        _log.warning("%s", message)


def _load(settings: ModelSettings, weights: str | Location | None) -> tuple[Any, Preprocessing]:
    model = load_model(
        settings.model,
        weights,
        weights_key=settings.weights_key,
        arguments=settings.model_args,
        folder=settings.model_folder,
    )
    own = own_recipe(settings.transform, settings.model_folder) if settings.transform else None
    given = (settings.image_size, settings.mean, settings.std, settings.resize, own)
    return model, Preprocessing.of(model).settled(*given)


def open_model(settings: ModelSettings) -> tuple[nn.Module, Preprocessing]:
    with _warnings_logged():
        model, preprocessing = _load(settings, settings.weights)
    _log.info("Input: %s.", preprocessing.description)
    return model, preprocessing


def open_models(job: LyapunovJob, latest: Run | None) -> list[Weights]:
    """One set of weights, or one for each checkpoint. The last sound one stands for all in the
    checks."""
    # On a cluster, only the workers can tell whether they have a GPU.
    if job.device == "cpu" or (job.compute.address == "local" and not torch.cuda.is_available()):
        require_backend(job.options.backend, torch.device("cpu"))
    pattern = Location.of(job.weights_file) if job.weights_file else None
    if pattern is None or not is_pattern(pattern):
        with _warnings_logged():
            method, network = _open(job, job.weights)
        return [Weights(method, *_tried(job, method, network), lambda: network)]

    recorded = (latest and latest.settings.get("checkpoints")) or []
    fields = Checkpoint.__dataclass_fields__.keys()
    known = [Checkpoint(*map(each.get, fields)) for each in recorded if fields <= each.keys()]
    series, folder = list_checkpoints(pattern, known), fixed_folder(pattern)
    for place in reversed(range(len(series))):
        with contextlib.suppress(*[Diverged] if place else []), _warnings_logged():
            last, network = _open(job, folder / series[place].name)
            break
    series[place] = replace(series[place], sha256=last.weights_sha256)
    shared, blocks = _tried(job, last, network)

    def load(method: Method, name: str) -> Network:
        if method == last:
            return network
        try:
            with warnings.catch_warnings(action="ignore"):
                found, own = _open(job, folder / name)
        except Diverged:
            raise
        except (InputError, FileNotFoundError) as error:
            raise CheckpointSkipped(f"{name} is skipped. {error}") from None
        if found.weights_sha256 != method.weights_sha256:
            raise CheckpointSkipped(f"{name} is skipped: it changed after it was listed.")
        if found != method:
            raise InputError(
                f"{name} has another network than {series[place].name}. Narrow --weights."
            )
        return own

    def weights(checkpoint: Checkpoint) -> Weights:
        method = replace(last, weights_sha256=checkpoint.sha256)
        rows = replace(shared, checkpoint=checkpoint.name, step=checkpoint.step)
        rows = replace(rows, fingerprint=_fingerprint(job, method))
        return Weights(method, rows, blocks, partial(load, method, checkpoint.name), checkpoint)

    return [weights(checkpoint) for checkpoint in series]


def _open(job: LyapunovJob, file: str | Location | None) -> tuple[Method, Network]:
    # A stock model may be a long download, and cannot loop.
    is_own = ":" in job.model or job.transform
    with time_limited(f"Loading {job.model}") if is_own else contextlib.nullcontext():
        model, preprocessing = _load(job, file)
    with time_limited(f"A trial of {job.model}"):
        network = as_network(
            model, job.at, job.depth, preprocessing=preprocessing, logits=job.logits
        )
    variant = fingerprint(getattr(model, "code_hash", None), job.weights_key)
    method = Method(
        job.model, model.weights_sha256, preprocessing, network.depth, job.options, variant
    )
    return method, network


def _fingerprint(job: LyapunovJob, method: Method) -> str:
    return fingerprint(job.fingerprinted(), method.identity, METHOD_VERSION)


def _tried(job: LyapunovJob, method: Method, network: Network) -> tuple[RowSpec, tuple[str, ...]]:
    """What the network's rows will hold, and its blocks' names."""
    with time_limited(f"A trial of {job.model}"):
        trajectory = method.check(network)
        blocks = network.block_names(method.preprocessing.blank())
    optional = method.options.columns + ([] if trajectory.logits is None else ["confidence"])
    rows = RowSpec(_fingerprint(job, method), optional)
    if job.classes is None:
        return rows, blocks
    classes = ClassNames.read(job.classes, max(require_logits(trajectory, "--classes").shape[1], 2))
    rows = replace(rows, annotate=classes.with_correctness, annotation=fingerprint(classes.names))
    return replace(rows, label_outputs=classes.label_outputs), blocks
