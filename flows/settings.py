"""One model of each job's settings, for flags, jobs files and flow parameters alike."""

from __future__ import annotations

import difflib
import posixpath
import re
import unicodedata
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.lyapunov import DEFAULT_TOLERANCE
from orbitlib.store.fingerprints import fingerprint
from orbitlib.store.layout import JOB_NAME


def _absolute(path: str, info: ValidationInfo) -> str:
    """Relative paths start at the jobs file's folder, or else at the working directory."""
    if not path:
        raise ValueError("the path is empty")
    base: Location | None = (info.context or {}).get("base")
    if base is None or "://" in path or path.startswith(("/", "~")):
        return str(Location.of(path))
    return str(base.at(posixpath.normpath((base / path).path)))


def _job_name(name: str) -> str:
    if not re.fullmatch(JOB_NAME, name) or len(name) > 100:
        raise ValueError(
            f'"{name}" cannot name a job. Use up to 100 lower-case letters, digits, - and _, '
            "beginning with a letter"
        )
    return name


def _listed(value: Any) -> Any:
    """A list may also be written as one text with commas, as on the command line."""
    values = value if isinstance(value, list | tuple) else [value]
    return [part for v in values for part in (v.split(",") if isinstance(v, str) else [v])]


def _per_channel(value: Any) -> Any:
    values = _listed(value)
    if len(values) not in (1, 3):
        raise ValueError("give one number, or one each for red, green and blue")
    return values * (3 // len(values))


Place = Annotated[
    str,
    BeforeValidator(lambda v: str(v) if hasattr(v, "__fspath__") else v),
    AfterValidator(_absolute),
]
JobName = Annotated[str, AfterValidator(_job_name)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


def _about(description: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Job(Settings):
    """What every computing command takes."""

    out: Place = Field(description="the store: a folder or a URI")
    job: JobName | None = _about("the job's name (default: made from the input and the model)")
    seed: int = _about("seeds every random choice", 0, ge=0, lt=2**63)
    device: Literal["auto", "cpu", "cuda"] = _about(
        "auto takes GPUs if Ray has or can get any", "auto"
    )
    workers: Count | None = _about("the most workers at once (default: one per GPU or CPU)")
    ray_address: str | None = _about("a Ray cluster (default: RAY_ADDRESS, else a private Ray)")
    node_wait: Positive | None = _about("seconds to wait for a node to join (default: 1200)")
    shard_timeout: Positive = _about("seconds without progress that end a worker", 600.0, le=1e6)
    recompute: bool = _about("compute everything again", False)
    keep: Count | None = _about("keep only this many of the job's runs")
    report: Place | None = _about("write the store's HTML report to this file afterwards")
    dry_run: bool = _about("say what was found and what would be done", False)

    @property
    def name(self) -> str:
        if self.job:
            return self.job
        words, identity = self._default_name()
        plain = unicodedata.normalize("NFKD", "-".join(words)).encode("ascii", "ignore").decode()
        stem = re.sub(r"[^a-z0-9]+", "-", plain.lower()).strip("-")[:70]
        return f"{stem if stem[:1].isalpha() else f'job-{stem}'}-{fingerprint(identity)[:6]}"

    def _default_name(self) -> tuple[list[str], object]:
        """Words for people, and what else tells this job from others."""
        raise NotImplementedError


class GuardedJob(Job):
    max_rejected: Share = _about("fail if more than this share of inputs is rejected", 0.5)
    max_vanished: Share = _about("fail if more than this share of the last run's is gone", 0.4)


class ModelSettings(Settings):
    model: str = _about("a torchvision name, or timm/NAME", "resnet101")
    weights: Place | None = _about("a safetensors file or checkpoint (default: pretrained)")
    at: Literal["hidden", "logits"] = _about("where the Jacobian ends", "hidden")
    depth: Count | None = _about("weight layers on the longest path, if it is no ResNet")
    image_size: int | None = _about("pixels a side (default: the model's)", ge=8, le=2048)
    mean: Annotated[tuple[float, ...], BeforeValidator(_per_channel)] | None = _about(
        "normalisation, as R,G,B (default: the model's)"
    )
    std: Annotated[tuple[Positive, ...], BeforeValidator(_per_channel)] | None = _about(
        "normalisation, as R,G,B (default: the model's)"
    )


class LyapunovJob(GuardedJob, ModelSettings):
    """Compute each image's Lyapunov exponents, and summarise them by class."""

    kind: Literal["lyapunov"] = "lyapunov"
    images: Place = Field(description="a folder, an image, a manifest, or tar or Parquet shards")
    top_k: Count = _about("how many exponents", 1, le=64)
    trials: Count = _about("random directions in the perturbation estimate", 1, le=1000)
    epsilon: float | None = _about("use two real trajectories this far apart", ge=1e-8)
    features: bool = _about("store each image's pooled feature vector", False)
    limit: Count | None = _about("take a seeded sample of this many images across the classes")
    tolerance: float = _about(
        "the residual at which an image has converged", DEFAULT_TOLERANCE, ge=1e-6, lt=1
    )
    max_iterations: Count | None = _about("Lanczos rounds (default: 100 + 20 × top-k)", le=2000)
    precision: Literal["float32", "float16", "bfloat16"] = _about(
        "of the tangents; the result is checked in float32", "float32"
    )
    batch_size: Count | None = _about("images computed together (default: by free memory)")

    def _default_name(self) -> tuple[list[str], object]:
        words = [Location.of(self.images).name[:30], self.model.removeprefix("timm/")]
        words += [f"limit{self.limit}"] if self.limit else []
        return words, (self.images, self.model, self.weights, self.limit)


class ExplainJob(ModelSettings):
    """Draw where an image is most sensitive, and how a perturbation grows through the layers."""

    image: Place = Field(description="an image file")
    output: Place | None = _about("a .png, .pdf or .svg file (default: IMAGE-explained.png, here)")
    epsilon: Positive | None = _about("the size of the perturbation that is drawn")
    seed: int = _about("seeds the random directions", 0, ge=0)


class FitJob(GuardedJob):
    """Fit an orbit manifold to a point cloud, or apply a saved one."""

    kind: Literal["fit"] = "fit"
    clouds: Annotated[
        tuple[Place, ...], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])
    ] = _about("files, folders or patterns that make one cloud", ())
    features_from: JobName | None = _about("take this Lyapunov job's features as the cloud")
    dim: Count | Literal["auto"] | None = _about("the number of flows, or auto")
    fields: Literal["mlp", "affine", "recurrent", "constant"] = _about("the vector fields", "mlp")
    encoder: Literal["mlp", "smooth", "linear"] = _about("the map from points to times", "mlp")
    columns: Annotated[tuple[str, ...], BeforeValidator(_listed)] | None = _about(
        "the coordinates, as a,b,c"
    )
    label: str | None = _about("the column or attribute of classes, or source for the file")
    labels: Place | None = _about("a file with one label per row")
    id: str | None = _about("a column to carry into points")
    per_class: bool = _about("fit one manifold to each class", False)
    standardize: bool = _about("scale each column by its own deviation", False)
    stable: bool = _about("contracting fields, and times that are not negative", False)
    bounded: bool = _about("keep the fields to the paper's norm bounds", False)
    refine: bool = _about("improve each point's times by Gauss–Newton", False)
    integrator: Literal["rk4", "dopri5"] = _about("how flows are solved", "rk4")
    threshold: Positive | None = _about("the relative error that satisfies --dim auto")
    max_steps: Count | None = _about("a limit on optimiser steps")
    starts: Count | None = _about("independent starts of each fit (default: one per worker)")
    points: Literal["full", "errors", "none"] = _about("how much to store of each point", "full")
    manifold: Place | None = _about("apply this saved manifold, or folder of them, and fit none")

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if bool(self.clouds) == bool(self.features_from):
            raise ValueError("give either the cloud's files or features_from")
        if self.dim is None and not self.manifold:
            raise ValueError("give dim, the manifold's dimension, or a saved manifold to apply")
        if self.per_class and not (
            self.label or self.labels or self.features_from or self.manifold
        ):
            raise ValueError("per_class needs classes; give label or labels")
        return self

    def _default_name(self) -> tuple[list[str], object]:
        first = self.features_from or posixpath.splitext(Location.of(self.clouds[0]).name)[0]
        words = [first[:40], *(["applied"] if self.manifold else [self.fields, f"dim{self.dim}"])]
        words += ["per-class"] if self.per_class else []
        return words, (self.clouds, words, self.features_from, self.manifold, self.max_steps)


class EnsembleJob(Job):
    """Sweep random Gaussian networks over width and variance."""

    kind: Literal["ensemble"] = "ensemble"
    activation: Literal["tanh", "relu"] = _about("the nonlinearity", "tanh")
    widths: (
        Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], BeforeValidator(_listed)] | None
    ) = _about("layer widths (default: a grid)", min_length=1)
    variances: Annotated[tuple[Positive, ...], BeforeValidator(_listed)] | None = _about(
        "width × the variance of one weight (default: a grid)", min_length=1
    )
    depth: int = _about("layers measured in each network", 150, ge=1, le=100_000)
    networks: int = _about("networks in each cell", 8, ge=2, le=10_000)

    @property
    def cells(self) -> list[tuple[int, float]]:
        from orbitlib.lyapunov.ensemble import DEFAULT_VARIANCES, DEFAULT_WIDTHS

        widths, variances = self.widths or DEFAULT_WIDTHS, self.variances or DEFAULT_VARIANCES
        return sorted({(int(width), float(v)) for width in widths for v in variances})

    def _default_name(self) -> tuple[list[str], object]:
        return ["ensemble", self.activation], (self.widths, self.variances)


AnyJob = LyapunovJob | FitJob | EnsembleJob
KINDS: dict[str, type[Job]] = {"lyapunov": LyapunovJob, "fit": FitJob, "ensemble": EnsembleJob}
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
        if not where:
            message = re.sub(
                r"\b(dim|labels?|per_class|features_from)\b",
                lambda m: f"--{m[0].replace('_', '-')}",
                message,
            )
        raise InputError(f"{where}{message.rstrip('.')}.")
    key = str(fault["loc"][0])
    name = key if where else f"--{key.replace('_', '-')}"
    if fault["type"] == "missing":
        raise InputError(f"{where}{name} is missing: {model.model_fields[key].description}.")
    raise InputError(f"{where}{name}: {message.rstrip('.')}.")
