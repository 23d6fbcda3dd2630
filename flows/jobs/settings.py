"""One model of each job's settings, for flags, jobs files and flow parameters alike."""

from __future__ import annotations

import difflib
import posixpath
import re
import unicodedata
from pkgutil import resolve_name
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from flows.jobs.values import (
    Count,
    JobName,
    Place,
    Positive,
    Share,
    about,
    classes_source,
    factory_arguments,
    listed,
    model_name,
    per_channel,
)
from orbitlib import kinds
from orbitlib.errors import InputError
from orbitlib.fingerprints import fingerprint
from orbitlib.locations import MOST_CONNECTIONS, Location
from orbitlib.lyapunov import DEFAULT_TOLERANCE


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=()
    )


class Job(Settings):
    """What every computing command takes."""

    kind: str
    out: Place = Field(description="the store: a folder or a URI")
    job: JobName | None = about("the job's name (default: made from the input and the model)")
    seed: int = about("seeds every random choice", 0, ge=0, lt=2**63)
    device: Literal["auto", "cpu", "cuda"] = about(
        "auto takes GPUs if Ray has or can get any", "auto"
    )
    workers: Count | None = about("the most workers at once (default: one per GPU or CPU)")
    ray_address: str | None = about("a Ray cluster (default: RAY_ADDRESS, else a private Ray)")
    node_wait: Positive | None = about("seconds to wait for a node to join (default: 1200)")
    shard_timeout: Positive = about("seconds without progress that end a worker", 600.0, le=1e6)
    recompute: bool = about("compute everything again", False)
    keep: Count | None = about("keep only this many of the job's runs")
    grace: float = about("seconds for which a pruned run's files stay", 3600.0, ge=0, le=1e9)
    report: Place | None = about("write the store's HTML report to this file afterwards")
    dry_run: bool = about("say what was found and what would be done", False)

    @property
    def name(self) -> str:
        if self.job:
            return self.job
        words, identity = self._default_name()
        plain = unicodedata.normalize("NFKD", "-".join(words)).encode("ascii", "ignore").decode()
        stem = re.sub(r"[^a-z0-9]+", "-", plain.lower()).strip("-")[:70]
        return f"{stem if stem[:1].isalpha() else f'job-{stem}'}-{fingerprint(identity)[:6]}"

    @property
    def depends_on(self) -> str | None:
        """The job whose features this one takes."""
        return None

    def _default_name(self) -> tuple[list[str], object]:
        """Words for people, and what else tells this job from others."""
        raise NotImplementedError


class GuardedJob(Job):
    max_rejected: Share = about("fail if more than this share of inputs is rejected", 0.5)
    max_vanished: Share = about("fail if more than this share of the last run's is gone", 0.4)


class ModelSettings(Settings):
    model: Annotated[str, AfterValidator(model_name)] = about(
        "a torchvision name, timm/NAME, hf/NAME, FILE.py:FACTORY or MODULE:FACTORY", "resnet101"
    )
    model_args: Annotated[dict[str, JsonValue], BeforeValidator(factory_arguments)] | None = about(
        "the factory's arguments, each as NAME=VALUE"
    )
    model_folder: Place | None = about("where MODULE is looked for first (default: here)")
    weights: Place | None = about(
        "a safetensors file or checkpoint, or a pattern for a series (default: pretrained)"
    )
    weights_key: str | None = about("which of a checkpoint's networks, such as state_dict_ema")
    at: str = about("where the Jacobian ends: hidden, logits or a layer's name", "hidden")
    depth: Count | None = about("what exponents are divided by (default: counted layers)")
    image_size: int | None = about("pixels a side (default: the model's)", ge=8, le=2048)
    mean: Annotated[tuple[float, ...], BeforeValidator(per_channel)] | None = about(
        "normalisation, as R,G,B (default: the model's)"
    )
    std: Annotated[tuple[Positive, ...], BeforeValidator(per_channel)] | None = about(
        "normalisation, as R,G,B (default: the model's)"
    )

    @model_validator(mode="before")
    @classmethod
    def _finds_its_module(cls, given: Any) -> Any:
        """A scheduled run starts elsewhere, so the folder is fixed when the job is read."""
        is_module = isinstance(given, dict) and re.fullmatch(
            r"[\w.]+(?<!\.py):[\w.]+", str(given.get("model"))
        )
        return given | {"model_folder": given.get("model_folder") or "."} if is_module else given


class LyapunovJob(GuardedJob, ModelSettings):
    """Compute each image's Lyapunov exponents, and summarise them by class."""

    kind: Literal["lyapunov"] = "lyapunov"
    images: Place = Field(description="a folder, an image, a manifest, or tar or Parquet shards")
    top_k: Count = about("how many exponents", 1, le=64)
    trials: Count = about("random directions in the perturbation estimate", 1, le=1000)
    epsilon: float | None = about("use two real trajectories this far apart", ge=1e-8)
    features: bool = about("store each image's pooled feature vector", False)
    classes: Annotated[str, BeforeValidator(str), AfterValidator(classes_source)] | None = about(
        "a text or JSON file that names the model's outputs, or imagenet"
    )
    boundary: bool = about("store each image's distance from a decision boundary", False)
    limit: Count | None = about("take a seeded sample of this many images across the classes")
    tolerance: float = about(
        "the residual at which an image has converged", DEFAULT_TOLERANCE, ge=1e-6, lt=1
    )
    max_iterations: Count | None = about("Lanczos rounds (default: 100 + 20 × top-k)", le=2000)
    precision: Literal["float32", "float16", "bfloat16"] = about(
        "of the tangents; the result is checked in float32", "float32"
    )
    batch_size: Count | None = about("images computed together (default: by free memory)")
    backend: Literal["auto", "triton", "torch"] = about(
        "auto takes triton on a GPU, if it proves equal to torch and faster", "auto"
    )
    readers: Count | None = about(
        "a worker's requests in flight (default: 64 on a GPU)", le=MOST_CONNECTIONS
    )
    decoders: Count | None = about("a worker's decoding threads (default: its CPUs)", le=1024)
    label_column: str | None = about("the labels' column in Parquet or a manifest, or JSON key")

    def _default_name(self) -> tuple[list[str], object]:
        words = [Location.of(self.images).name[:30], posixpath.basename(self.model)]
        words += [f"limit{self.limit}"] if self.limit else []
        choices = [choice for choice in (self.model_args, self.weights_key) if choice]
        return words, (self.images, self.model, self.weights, self.limit, *choices)


class ExplainJob(ModelSettings):
    """Draw where an image is most sensitive, and how a perturbation grows through the layers."""

    image: Place = Field(description="an image file")
    output: Place | None = about("a .png, .pdf or .svg file (default: IMAGE-explained.png, here)")
    epsilon: Positive | None = about("the size of the perturbation that is drawn")
    seed: int = about("seeds the random directions", 0, ge=0)


ONE_ORBIT = (
    *("fields", "encoder", "stable", "bounded", "refine", "integrator"),
    *("threshold", "max_steps", "starts", "manifold"),
)
"""The settings of a fit that an atlas does not have."""


class FitJob(GuardedJob):
    """Fit an orbit manifold or an atlas to a point cloud, or apply a saved one."""

    kind: Literal["fit"] = "fit"
    clouds: Annotated[
        tuple[Place, ...], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])
    ] = about("files, folders or patterns that make one cloud", ())
    features_from: JobName | None = about("take this Lyapunov job's features as the cloud")
    dim: Count | Literal["auto"] | None = about("the number of flows, or auto (an atlas: 2)")
    charts: Count | None = about("fit an atlas of this many charts", le=1_000_000)
    tolerance: Positive | None = about("fit an atlas until 95% of points lie within this distance")
    where: str | None = about('take only the points that meet a SQL condition, such as "z < 500"')
    fields: Literal["mlp", "affine", "recurrent", "constant"] = about("the vector fields", "mlp")
    encoder: Literal["mlp", "smooth", "linear"] = about("the map from points to times", "mlp")
    columns: Annotated[tuple[str, ...], BeforeValidator(listed)] | None = about(
        "the coordinates, as a,b,c"
    )
    label: str | None = about("the column or attribute of classes, or source for the file")
    labels: Place | None = about("a file with one label per row")
    id: str | None = about("a column to carry into points")
    per_class: bool = about("fit one manifold to each class", False)
    standardize: bool = about("scale each column by its own deviation", False)
    stable: bool = about("contracting fields, and times that are not negative", False)
    bounded: bool = about("keep the fields to the paper's norm bounds", False)
    refine: bool | None = about(
        "improve each point's times by Gauss–Newton (default: where that lowers the error)"
    )
    integrator: Literal["rk4", "dopri5"] = about("how flows are solved", "rk4")
    threshold: Positive | None = about("the relative error that satisfies --dim auto")
    max_steps: Count | None = about("a limit on optimiser steps")
    starts: Count | None = about("independent starts of each fit (default: one per worker)")
    points: Literal["full", "errors", "none"] = about("how much to store of each point", "full")
    manifold: Place | None = about("apply this saved manifold, or folder of them, and fit none")

    @model_validator(mode="before")
    @classmethod
    def _is_a_surface(cls, given: Any) -> Any:
        is_atlas = isinstance(given, dict) and (given.get("charts") or given.get("tolerance"))
        return given | {"dim": 2} if is_atlas and given.get("dim") is None else given

    @property
    def is_atlas(self) -> bool:
        return bool(self.charts or self.tolerance)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        for name in ONE_ORBIT if self.is_atlas else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(
                    f"`{name}` does not go with `charts` or `tolerance`. Leave one out"
                )
        if self.is_atlas and self.dim == "auto":
            raise ValueError("an atlas needs a number for `dim`, such as 2 for a surface")
        if bool(self.clouds) == bool(self.features_from):
            raise ValueError("give either the cloud's files or `features_from`")
        if self.dim is None and not self.manifold:
            raise ValueError("give `dim`, the manifold's dimension, or a saved manifold to apply")
        if self.per_class and not (
            self.label or self.labels or self.features_from or self.manifold
        ):
            raise ValueError("`per_class` needs classes; give `label` or `labels`")
        if self.features_from and (self.columns or self.labels):
            raise ValueError(
                "`features_from` takes each image's features and class. "
                "Leave out `columns` and `labels`"
            )
        return self

    @property
    def depends_on(self) -> str | None:
        return self.features_from

    def _default_name(self) -> tuple[list[str], object]:
        first = self.features_from or posixpath.splitext(Location.of(self.clouds[0]).name)[0]
        model = "atlas" if self.is_atlas else self.fields
        words = [first[:40], *(["applied"] if self.manifold else [model, f"dim{self.dim}"])]
        words += ["per-class"] if self.per_class else []
        identity = (self.clouds, words, self.features_from, self.manifold, self.max_steps)
        choices = (self.charts, self.tolerance, self.where)
        return words, identity + choices * any(choices)


class EnsembleJob(Job):
    """Sweep random Gaussian networks over width and variance."""

    kind: Literal["ensemble"] = "ensemble"
    activation: Literal["tanh", "relu"] = about("the nonlinearity", "tanh")
    widths: (
        Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], BeforeValidator(listed)] | None
    ) = about("layer widths (default: a grid)", min_length=1)
    variances: Annotated[tuple[Positive, ...], BeforeValidator(listed)] | None = about(
        "width × the variance of one weight (default: a grid)", min_length=1
    )
    depth: int = about("layers measured in each network", 150, ge=1, le=100_000)
    networks: int = about("networks in each cell", 8, ge=2, le=10_000)

    @property
    def cells(self) -> list[tuple[int, float]]:
        from orbitlib.lyapunov.ensemble import DEFAULT_VARIANCES, DEFAULT_WIDTHS

        widths, variances = self.widths or DEFAULT_WIDTHS, self.variances or DEFAULT_VARIANCES
        return sorted({(int(width), float(v)) for width in widths for v in variances})

    def _default_name(self) -> tuple[list[str], object]:
        return ["ensemble", self.activation], (self.widths, self.variances)


AnyJob = LyapunovJob | FitJob | EnsembleJob
KINDS: dict[str, type[Job]] = {
    name: resolve_name(kind.settings) for name, kind in kinds.KINDS.items()
}
_Model = TypeVar("_Model", bound=Settings)


def unknown_key(key: str, known: list[str], where: str) -> InputError:
    nearest = difflib.get_close_matches(key.lower(), known, 1, 0)[0]
    return InputError(f'{where}unknown key "{key}". Did you mean "{nearest}"?')


def parse(
    model: type[_Model], values: dict[str, Any], where: str = "", base: Location | None = None
) -> _Model:
    """Validate, with a one-line error. Without `where`, the values came from flags."""
    for key in values.keys() - model.model_fields.keys():
        raise unknown_key(key, list(model.model_fields), where)
    try:
        return model.model_validate(values, context={"base": base})
    except ValidationError as error:
        fault = error.errors()[0]
    message = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not fault["loc"]:
        spelling = (lambda m: m[1]) if where else (lambda m: f"--{m[1].replace('_', '-')}")
        message = re.sub(r"`(\w+)`", spelling, message)
        raise InputError(f"{where}{message.rstrip('.')}.")
    key = str(fault["loc"][0])
    name = key if where else f"--{key.replace('_', '-')}"
    if fault["type"] == "missing":
        raise InputError(f"{where}{name} is missing: {model.model_fields[key].description}.")
    raise InputError(f"{where}{name}: {message.rstrip('.')}.")
