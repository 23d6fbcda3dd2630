"""The settings of `orbit fit`."""

from __future__ import annotations

import posixpath
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from orbitlib.files.locations import Location
from orbitlib.settings import Effect, setting
from tasks.cluster.workload import Compute
from tasks.job import GuardedJob
from tasks.settings import Count, Place, Positive, job_name, listed

_numbers = partial(setting, Effect.NUMBERS)
_ONE_ORBIT = (
    *("fields", "encoder", "stable", "bounded", "refine", "integrator"),
    *("threshold", "max_steps", "starts", "manifold"),
)
"""The settings of a fit that an atlas does not have."""


def _job_and_step(name: str) -> str:
    job_name(name.partition("@")[0])
    return name


class FitJob(GuardedJob):
    """Fit an orbit manifold or an atlas to a point cloud, or apply a saved one."""

    summary = "point_classes"

    kind: Literal["fit"] = "fit"
    clouds: Annotated[
        tuple[Place, ...], BeforeValidator(lambda v: v if isinstance(v, list | tuple) else [v])
    ] = _numbers(
        "files, folders or patterns of one cloud",
        (),
        by_content=True,
        positional=True,
    )
    features_from: Annotated[str, AfterValidator(_job_and_step)] | None = _numbers(
        "take this Lyapunov job's features as the cloud; JOB@STEP chooses a checkpoint"
    )
    dim: Count | Literal["auto"] | None = _numbers(
        "fit one orbit of this many flows, or auto (default: an atlas of a surface, to its noise)"
    )
    charts: Count | None = _numbers("fit an atlas of this many charts", le=1_000_000)
    tolerance: Positive | None = _numbers("fit an atlas until 95% of points are this near")
    where: str | None = _numbers('take the points that meet a SQL condition, such as "z < 500"')
    fields: Literal["mlp", "affine", "recurrent", "constant"] = _numbers("the vector fields", "mlp")
    encoder: Literal["mlp", "smooth", "linear"] = _numbers("the map from points to times", "mlp")
    columns: Annotated[tuple[str, ...], BeforeValidator(listed)] | None = _numbers(
        "the coordinates, as a,b,c"
    )
    crs: str | None = _numbers(
        "the reference system to work in, and that of files that state none", max_length=20_000
    )
    header: bool | None = _numbers(
        "whether a text file's first row of numbers names the columns (default: as the rest shows)"
    )
    label: str | None = _numbers("the column or attribute of classes, or source for the file")
    labels: Place | None = _numbers("a file with one label per row")
    id: str | None = _numbers("a column to carry into points")
    per_class: bool = _numbers("fit one manifold to each class", False)
    standardize: bool = _numbers("scale each column by its own deviation", False)
    stable: bool = _numbers("contracting fields, and times that are not negative", False)
    bounded: bool = _numbers("keep the fields to the paper's norm bounds", False)
    refine: bool | None = _numbers(
        "improve each point's times by Gauss–Newton (default: where that lowers the error)"
    )
    integrator: Literal["rk4", "dopri5"] = _numbers("how flows are solved", "rk4")
    threshold: Positive | None = _numbers(
        "the relative error at which --dim auto takes fewer flows"
    )
    max_steps: Count | None = _numbers("a limit on optimiser steps")
    starts: Count | None = _numbers("independent starts of each fit (default: one per worker)")
    points: Literal["full", "errors", "none"] = setting(
        Effect.COLUMNS, "how much to store of each point", "full"
    )
    manifold: Place | None = _numbers(
        "apply this saved manifold, or folder of them, and fit none",
        by_content=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _is_a_surface(cls, given: Any) -> Any:
        is_atlas = isinstance(given, dict) and (given.get("charts") or given.get("tolerance"))
        return given | {"dim": 2} if is_atlas and given.get("dim") is None else given

    @property
    def is_atlas(self) -> bool:
        return bool(self.charts or self.tolerance or not (self.dim or self.manifold))

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        for name in _ONE_ORBIT if self.is_atlas else ():
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(
                    f"`{name}` does not go with `charts` or `tolerance`. Leave one out"
                    if self.dim
                    else f"`{name}` is a setting of one orbit. Give `dim`, its dimension, too"
                )
        if self.is_atlas and self.dim == "auto":
            raise ValueError("an atlas needs a number for `dim`, such as 2 for a surface")
        if bool(self.clouds) == bool(self.features_from):
            raise ValueError("give either the cloud's files or `features_from`")
        if self.features_from and not (self.dim or self.manifold):
            raise ValueError("give `dim`, the manifold's dimension, or a saved manifold to apply")
        if self.per_class and not (
            self.label or self.labels or self.features_from or self.manifold
        ):
            raise ValueError("`per_class` needs classes; give `label` or `labels`")
        if self.features_from and (self.columns or self.labels or self.crs):
            raise ValueError(
                "`features_from` takes each image's features and class. "
                "Leave out `columns`, `labels` and `crs`"
            )
        return self

    @classmethod
    def inherited(cls, shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """An atlas passes over one orbit's settings, and a saved fit over an atlas's."""
        taken = super().inherited(shared, own)
        given = taken.keys() | own.keys()
        if {"dim", "manifold"} & given and not {"charts", "tolerance"} & given:
            return taken
        unwanted = ("charts", "tolerance") if "manifold" in own else _ONE_ORBIT
        return {key: value for key, value in taken.items() if key not in unwanted}

    @property
    def compute(self) -> Compute:
        """No GPU has been measured on a fit, whose small float64 steps probably suit a CPU."""
        return super().compute.on("cuda" if self.device == "cuda" else "cpu")

    @property
    def depends_on(self) -> str | None:
        return self.features_from and self.features_from.partition("@")[0]

    def _default_name(self) -> tuple[list[str], object]:
        first = self.features_from or posixpath.splitext(Location.of(self.clouds[0]).name)[0]
        model = "atlas" if self.is_atlas else self.fields
        words = [first[:40], *(["applied"] if self.manifold else [model, f"dim{self.dim or 2}"])]
        words += ["per-class"] if self.per_class else []
        identity = (self.clouds, words, self.features_from, self.manifold, self.max_steps)
        choices = (self.charts, self.tolerance, self.where)
        # A choice that is not made adds nothing, so that jobs keep their names across releases.
        made = [*(choices if any(choices) else ()), *([self.crs] if self.crs else ())]
        return words, [*identity, *made]
