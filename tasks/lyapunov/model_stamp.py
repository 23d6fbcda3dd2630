"""Whether a job's model may have changed, told without loading it or torch."""

from __future__ import annotations

import contextlib
import importlib.metadata
from pathlib import Path
from typing import TYPE_CHECKING

import orbitlib
from orbitlib.files.locations import Location
from orbitlib.files.patterns import is_pattern, matching
from orbitlib.settings import Effect, fingerprint

if TYPE_CHECKING:
    from tasks.lyapunov.settings import LyapunovJob


def settings_stamp(job: LyapunovJob) -> str | None:
    """It changes with the settings, the files that they name, and the libraries that read those.

    A factory or a transform has none, since the user's code may read anything.
    """
    if ":" in job.model or job.transform:
        return None
    files = [job.weights_file, None if job.classes == "imagenet" else job.classes]
    library, _, name = job.model.partition("/")
    if library == "hf" and name.startswith("/"):
        files.append(f"{name}/*")
    elif library in ("hf", "timm"):  # a classifier that was saved alone takes these too
        files.append(_cached_revision(name if library == "hf" else job.model))
    versions = [orbitlib.__version__]
    for package in ("torch", "torchvision", "timm", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(importlib.metadata.version(package))
    stamps = [_stamps(Location.of(file)) for file in files if file]
    settings = job.with_effect(Effect.NUMBERS, Effect.COLUMNS)
    return fingerprint(settings, job.max_rejected, stamps, versions)


def _cached_revision(repository: str) -> str | None:
    """The files of the revision that Hugging Face's cache would load."""
    from huggingface_hub import try_to_load_from_cache

    for name in ("config.json", "model.safetensors"):
        if isinstance(file := try_to_load_from_cache(repository, name), str):
            return f"{Path(file).parent}/*"
    return None


def _stamps(pattern: Location) -> list[object]:
    found = matching(pattern) if is_pattern(pattern) else [pattern.info()]
    files = (info for info in found if info.is_file)
    return [(f.path, f.size, f.mtime_ns, pattern.at(f.path).changed_ns()) for f in files]
