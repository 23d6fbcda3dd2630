"""The settings of `orbit lyapunov` and `orbit explain`."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, JsonValue, ValidationInfo, model_validator

from orbitlib.files.locations import MOST_CONNECTIONS, Location
from orbitlib.lyapunov.measure.options import Options
from orbitlib.settings import Effect, setting
from tasks.job import GuardedJob, operational
from tasks.settings import Count, Declared, Place, Positive, absolute, declared_in, listed

_FILLED_BY = {
    "classes": ("accuracy", "correct", "predicted_label", "label_probability", "label_outputs"),
    "boundary": ("boundary_distance", "median_boundary_distance"),
    "features": ("features",),
    "entropy": (
        *("entropy", "entropy_error", "expanding", "stable_rank", "density"),
        *("mean_entropy", "mean_expanding", "mean_stable_rank"),
    ),
    "top_k": (
        *("log_growth", "relative_log_growth", "exponent", "spectrum", "perturbation_exponent"),
        *("converged", "residual", "iterations", "layer_growth", "mean", "variance", "min"),
        *("median", "max", "ci_low", "ci_high", "perturbation_mean", "perturbation_variance"),
        "layer_noise_growth",
    ),
}
"""The columns that are null unless a setting is on."""


def _per_channel(value: Any) -> Any:
    values = listed(value)
    if len(values) not in (1, 3):
        raise ValueError("give one number, or one each for red, green and blue")
    return values * (3 // len(values))


def _model_name(name: str, info: ValidationInfo) -> str:
    """A factory's file, and a folder after `hf/` or `timm/`, are paths like any other."""
    file, _, factory = name.rpartition(":")
    if file.endswith(".py"):
        return f"{absolute(file, info)}:{factory}"
    library, _, folder = name.partition("/")
    if library in ("hf", "timm") and folder:
        place = Location.of(absolute(folder, info))
        # A folder of results may well be called after one of timm's models.
        if place.is_folder() if library == "hf" else (place / "config.json").exists():
            return f"{library}/{absolute(folder, info)}"
    return name


def _factory_arguments(given: Any) -> Any:
    """Flags give `NAME=VALUE`, where a value is JSON or else text; or one JSON object."""
    found: dict[str, Any] = {}
    for word in [given] if isinstance(given, str) else given if isinstance(given, list) else ():
        name, is_pair, text = ("", "", word) if word.startswith("{") else word.partition("=")
        try:
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except (ValueError, RecursionError):
            value = text
        if not (is_pair or isinstance(value, dict)):
            raise ValueError(f'give NAME=VALUE, not "{word}"')
        found |= {name: value} if is_pair else value
    return found or given


def _place_or(word: str) -> AfterValidator:
    return AfterValidator(lambda place, info: place if place == word else absolute(place, info))


def _transform_name(name: str, info: ValidationInfo) -> str:
    if ":" not in name:
        raise ValueError("give FILE.py:NAME or MODULE:NAME")
    return _model_name(name, info)


def _by_content(about: str, default: Any = None, **more: Any) -> Any:
    return setting(Effect.NUMBERS, about, default, by_content=True, **more)


class ModelSettings(Declared):
    model: Annotated[str, AfterValidator(_model_name)] = setting(
        Effect.NUMBERS,
        "a torchvision name, timm/NAME, hf/NAME, FILE.py:FACTORY or MODULE:FACTORY",
        "resnet101",
    )
    model_args: Annotated[dict[str, JsonValue], BeforeValidator(_factory_arguments)] | None = (
        _by_content("a factory's or a timm model's arguments, each as NAME=VALUE")
    )
    model_folder: Place | None = operational("where MODULE is looked for first (default: here)")
    weights: Annotated[str, BeforeValidator(str), _place_or("random")] | None = _by_content(
        "a checkpoint, a pattern for a series, or random (default: pretrained)"
    )
    weights_key: str | None = _by_content("which of a checkpoint's networks, as state_dict_ema")
    at: str = setting(
        Effect.NUMBERS, "where the Jacobian ends: hidden, logits or a layer's name", "hidden"
    )
    logits: Annotated[str, BeforeValidator(str)] | None = setting(
        Effect.NUMBERS, "the index or key of the logits, if the model returns several outputs"
    )
    depth: Count | None = _by_content("what exponents are divided by (default: counted layers)")
    resize: Literal["crop", "stretch"] = _by_content(
        "crop is the model's own evaluation recipe; stretch keeps the whole picture", "crop"
    )
    transform: Annotated[str, AfterValidator(_transform_name)] | None = _by_content(
        "your own evaluation transform of a PIL image, as FILE.py:NAME"
    )
    image_size: int | None = _by_content("pixels a side (default: the model's)", ge=8, le=2048)
    mean: Annotated[tuple[float, ...], BeforeValidator(_per_channel)] | None = _by_content(
        "normalisation, as R,G,B (default: the model's)"
    )
    std: Annotated[tuple[Positive, ...], BeforeValidator(_per_channel)] | None = _by_content(
        "normalisation, as R,G,B (default: the model's)"
    )

    @model_validator(mode="before")
    @classmethod
    def _finds_its_module(cls, given: Any) -> Any:
        """A scheduled run starts elsewhere, so the folder is fixed when the job is read."""
        is_module = isinstance(given, dict) and any(
            re.fullmatch(r"[\w.]+(?<!\.py):[\w.]+", str(given.get(key)))
            for key in ("model", "transform")
        )
        return given | {"model_folder": given.get("model_folder") or "."} if is_module else given

    @property
    def weights_file(self) -> str | None:
        return None if self.weights == "random" else self.weights


class LyapunovJob(GuardedJob, declared_in(Options), ModelSettings):  # type: ignore[misc]
    """Compute each image's Lyapunov exponents, and summarise them by class."""

    summary = "lyapunov_classes"

    kind: Literal["lyapunov"] = "lyapunov"
    images: Place = _by_content(
        "a folder, an image, a manifest, or tar or Parquet shards", ..., positional=True
    )
    limit: Count | None = _by_content("take a seeded sample of this many images across the classes")
    label_column: str | None = _by_content("a column, JSON key, folders, sidecars or tables")
    classes: Annotated[str, BeforeValidator(str), _place_or("imagenet")] | None = setting(
        Effect.COLUMNS, "a text or JSON file that names the model's outputs, or imagenet"
    )
    readers: Count | None = operational(
        "a worker's requests in flight (default: 64 on a GPU)", le=MOST_CONNECTIONS
    )
    decoders: Count | None = operational("a worker's decoding threads (default: its CPUs)", le=1024)

    @property
    def options(self) -> Options:
        return Options(**self.model_dump(include={field.name for field in fields(Options)}))

    def unfilled(self) -> dict[str, Sequence[str]]:
        return {f"`{name}`": own for name, own in _FILLED_BY.items() if not getattr(self, name)}

    def _default_name(self) -> tuple[list[str], object]:
        words = [Location.of(self.images).name[:30], posixpath.basename(self.model)]
        words += [f"limit{self.limit}"] if self.limit else []
        choices = [choice for choice in (self.model_args, self.weights_key) if choice]
        return words, (self.images, self.model, self.weights, self.limit, *choices)


class ExplainJob(ModelSettings):
    """Draw where an image is most sensitive, and how a perturbation grows through the layers."""

    image: Place = _by_content("an image file", ..., positional=True)
    output: Place | None = operational("a .png, .pdf or .svg file (default: IMAGE-explained.png)")
    epsilon: Positive | None = setting(Effect.NUMBERS, "the size of the perturbation that is drawn")
    seed: int = setting(Effect.NUMBERS, "seeds the random directions", 0, ge=0)
