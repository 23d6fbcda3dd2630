"""Look at a job's inputs, so that what is wrong with them shows before Ray or Prefect start."""

from __future__ import annotations

import itertools
import logging
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flows.settings import Job, LyapunovJob, ModelSettings
from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.readers.image_sets import Entry, Listing, list_archive, list_images, read_entries
from orbitlib.readers.image_sets.entries import is_hidden
from orbitlib.store.layout import Store

if TYPE_CHECKING:
    from torch import nn

    from orbitlib.lyapunov.method import Method
    from orbitlib.lyapunov.operators import Network
    from orbitlib.lyapunov.preprocessing import Preprocessing

_log = logging.getLogger("orbitlib")


def check_destination(job: Job) -> None:
    """The store can be written, the job's name is free for its kind, and the device may exist."""
    out = Location.of(job.out)
    if out.is_local:
        nearest = next(path for path in (Path(out.path), *Path(out.path).parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{out}: {nearest} is not a folder that can be written. Change --out.")
    elif out.info().is_file or not out.at(out.path.partition("/")[0]).exists():
        raise InputError(f"{out}: no such bucket, or the name is a file's. Change --out.")
    last = Store(out).latest(job.name)
    if last and last.kind != getattr(job, "kind", None):
        raise InputError(f'"{job.name}" is a {last.kind} job in {out}. Choose another --job.')
    if job.report and Location.of(job.report).is_folder():
        raise InputError(f"{job.report} is a folder. Give --report the name of an HTML file.")
    if job.device == "cuda" and not (job.ray_address or os.environ.get("RAY_ADDRESS")):
        import torch

        if not torch.cuda.is_available():
            raise InputError("--device cuda, but torch finds no GPU here. Use --device cpu.")


def open_model(settings: ModelSettings) -> tuple[nn.Module, Preprocessing]:
    from orbitlib.lyapunov.models import load_model
    from orbitlib.lyapunov.preprocessing import Preprocessing

    with warnings.catch_warnings(record=True) as caught:
        model = load_model(settings.model, settings.weights)
    for warning in caught:
        _log.warning("%s", warning.message)
    own = Preprocessing.of(model)
    return model, own.overridden(settings.image_size, settings.mean, settings.std)


@dataclass(frozen=True)
class ImageInputs:
    listing: Listing
    method: Method
    network: Network


def inspect_images(job: LyapunovJob) -> ImageInputs:
    _require_store_outside(Location.of(job.images), Location.of(job.out))
    listing = list_images(job.images)
    check_destination(job)
    # Once a job has run, its unchanged files are not read again, even for this.
    if not Store(Location.of(job.out)).latest(job.name) or not (
        listing.entries or listing.archives
    ):
        _require_an_image(listing, job.images)

    from orbitlib.lyapunov.method import Method
    from orbitlib.lyapunov.networks import as_network

    model, preprocessing = open_model(job)
    network = as_network(model, job.at, job.depth)
    given = job.model_dump(include=set(Method.__dataclass_fields__))
    resolved: dict[str, Any] = {"weights_sha256": model.weights_sha256, "depth": network.depth}
    method = Method(**given | resolved, preprocessing=preprocessing)
    method.check(network)
    return ImageInputs(listing, method, network)


def _require_store_outside(images: Location, out: Location) -> None:
    is_inside = f"{out.path}/".startswith(f"{images.path}/")
    if is_inside and not is_hidden(out.path.removeprefix(images.path)):
        raise InputError(
            f"{out} is inside {images}, where the next run would take its files for inputs. "
            "Put --out elsewhere."
        )


def _require_an_image(listing: Listing, images: str) -> None:
    from orbitlib.readers.images import UnusableImage, decode_channels

    reasons = [f"{reject.source}: {reject.reason}" for reject in listing.rejects[:1]]

    def members(archive: Entry) -> list[Entry]:
        inside = list_archive(archive)
        reasons.extend(f"{reject.source}: {reject.reason}" for reject in inside.rejects[:1])
        return inside.entries

    loose = sorted(listing.entries, key=lambda entry: not entry.is_meant_as_image)
    packed = itertools.chain.from_iterable(map(members, listing.archives))
    for entry in itertools.chain(packed, loose):
        try:
            next(decode_channels(next(read_entries([entry]))))
        except (UnusableImage, PermissionError, FileNotFoundError) as error:
            reasons = [*reasons[:1], f"{entry.path}: {error}"]
        else:
            return
    raise InputError(
        f"{images}: no usable image" + (f" ({reasons[0]})." if reasons else "; it is empty.")
    )
