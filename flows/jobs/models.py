"""A Lyapunov job's network, with each set of weights that it is to be computed under."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
from torch import nn

from flows.jobs.settings import LyapunovJob, ModelSettings
from orbitlib.errors import InputError, OrbitError
from orbitlib.fingerprints import fingerprint
from orbitlib.locations import Location
from orbitlib.lyapunov.estimates import require_logits
from orbitlib.lyapunov.jacobians.operators import Network
from orbitlib.lyapunov.method import Method
from orbitlib.lyapunov.models import load_model
from orbitlib.lyapunov.models.classes import Classes
from orbitlib.lyapunov.models.networks import as_network
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.lyapunov.models.resnets import residual_blocks
from orbitlib.lyapunov.models.series import Checkpoint, list_checkpoints
from orbitlib.patterns import fixed_folder, is_pattern
from orbitlib.store.image_rows import Recipe
from orbitlib.store.layout import Run

_log = logging.getLogger("orbitlib")


class CheckpointChanged(OrbitError):
    """A training script replaced or deleted a checkpoint after it was listed."""


@dataclass(frozen=True)
class Weights:
    """`load` gives the network, and is called only if there is something to compute."""

    method: Method
    recipe: Recipe
    load: Callable[[], Network]
    checkpoint: Checkpoint | None


@dataclass(frozen=True)
class Models:
    """One set of `weights`, or one for each checkpoint of a training run."""

    weights: list[Weights]

    @staticmethod
    def fingerprint(done: Sequence[Weights]) -> str:
        names = [weights.method.fingerprint for weights in done]
        return fingerprint(names) if done[0].checkpoint else names[0]

    @staticmethod
    def resolved(done: Sequence[Weights]) -> dict[str, Any]:
        """What the run records of its model, besides the job's own settings."""
        series = [
            asdict(weights.checkpoint) | {"fingerprint": weights.method.fingerprint}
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
    own = Preprocessing.of(model)
    return model, own.overridden(settings.image_size, settings.mean, settings.std)


def open_model(settings: ModelSettings) -> tuple[nn.Module, Preprocessing]:
    with _warnings_logged():
        return _load(settings, settings.weights)


def open_models(job: LyapunovJob, latest: Run | None) -> Models:
    """Of a series, the last checkpoint stands for all in the checks."""
    pattern = Location.of(job.weights) if job.weights else None
    if pattern is None or not is_pattern(pattern):
        with _warnings_logged():
            method, network = _open(job, pattern)
        return Models([Weights(method, _recipe(job, method, network), lambda: network, None)])

    recorded = (latest and latest.settings.get("checkpoints")) or []
    known = [
        Checkpoint(*(each[name] for name in Checkpoint.__dataclass_fields__)) for each in recorded
    ]
    series, folder = list_checkpoints(pattern, known), fixed_folder(pattern)
    with _warnings_logged():
        last, network = _open(job, folder / series[-1].name)
    series[-1] = replace(series[-1], sha256=last.weights_sha256)
    shared = _recipe(job, last, network)

    def load(method: Method, name: str) -> Network:
        if method == last:
            return network
        try:
            with warnings.catch_warnings(action="ignore"):
                found, own = _open(job, folder / name)
        except (InputError, FileNotFoundError) as error:
            if "does not fit" in str(error):
                raise CheckpointChanged(f"{name} is skipped. {error}") from None
            found = None
        if found is None or found.weights_sha256 != method.weights_sha256:
            raise CheckpointChanged(f"{name} is skipped: it changed after it was listed.")
        if found != method:
            raise InputError(
                f"{name} has another network than {series[-1].name}. Narrow --weights."
            )
        return own

    def weights(checkpoint: Checkpoint) -> Weights:
        method = replace(last, weights_sha256=checkpoint.sha256)
        named = replace(shared, checkpoint=checkpoint.name, step=checkpoint.step)
        recipe = replace(named, fingerprints=method.fingerprints)
        return Weights(method, recipe, partial(load, method, checkpoint.name), checkpoint)

    return Models([weights(checkpoint) for checkpoint in series])


def _open(job: LyapunovJob, file: Location | None) -> tuple[Method, Network]:
    model, preprocessing = _load(job, file)
    network = as_network(model, job.at, job.depth, preprocessing=preprocessing)
    # Release 0.1.0 took the logits of anything but a ResNet, and recorded them as "hidden".
    is_located = job.at == "hidden" and not residual_blocks(model)
    variant = [getattr(model, "code_hash", None), job.weights_key, is_located]
    given = job.model_dump(include=set(Method.__dataclass_fields__))
    given |= {"weights_sha256": model.weights_sha256, "depth": network.depth}
    given["variant"] = fingerprint(variant) if any(variant) else None
    return Method(**given, preprocessing=preprocessing), network


def _recipe(job: LyapunovJob, method: Method, network: Network) -> Recipe:
    trajectory = method.check(network)
    recipe = Recipe(method.fingerprints, method.features, method.boundary)
    if job.classes is None:
        return recipe
    classes = Classes.read(job.classes, max(require_logits(trajectory, "--classes").shape[1], 2))
    return replace(
        recipe, annotate=partial(_judged, classes), annotation=fingerprint(classes.names)
    )


def _judged(classes: Classes, rows: pa.Table) -> pa.Table:
    """With `predicted_label` and `correct`."""
    pairs = list(zip(rows["label"].to_pylist(), rows["predicted"].to_pylist(), strict=True))
    names = {(label, output): classes.name_of(output, label) for label, output in set(pairs)}
    right = {label: classes.outputs_of(label) for label, _ in names}
    correct = [output in right[label] if right[label] else None for label, output in pairs]
    rows = rows.append_column("predicted_label", pa.array(map(names.get, pairs), pa.string()))
    return rows.append_column("correct", pa.array(correct, pa.bool_()))
