"""What to compute for each input. Each `setting` here is also one of `orbit lyapunov`."""

from dataclasses import dataclass, fields
from typing import Literal, get_args

from orbitlib.errors import InputError
from orbitlib.lyapunov import DEFAULT_TOLERANCE
from orbitlib.settings import Effect, setting

Precision = Literal["float32", "float16", "bfloat16"]
BackendName = Literal["auto", "triton", "torch"]


@dataclass(frozen=True)
class Options:
    top_k: int = setting(Effect.NUMBERS, "how many exponents; 0 skips them", 1, ge=0, le=64)
    trials: int = setting(
        Effect.NUMBERS, "random directions in the perturbation estimate", 1, ge=1, le=1000
    )
    epsilon: float | None = setting(
        Effect.NUMBERS, "use two real trajectories this far apart", ge=1e-8
    )
    tolerance: float = setting(
        Effect.NUMBERS, "the most residual to allow", DEFAULT_TOLERANCE, ge=1e-6, lt=1
    )
    max_iterations: int | None = setting(
        Effect.NUMBERS, "Lanczos rounds (default: 100 + 20 × top-k)", ge=1, le=2000
    )
    precision: Precision = setting(
        Effect.NUMBERS, "of the tangents; the result is checked in float32", "float32"
    )
    seed: int = 0
    features: bool = setting(
        Effect.COLUMNS, "store each image's pooled feature vector", False, adds="features"
    )
    direction: bool = False
    batch_size: int | None = setting(
        Effect.OPERATIONAL, "images computed together (default: by free memory)", ge=1
    )
    backend: BackendName = setting(
        Effect.OPERATIONAL, "auto takes triton on a GPU, if it is equal to torch and faster", "auto"
    )
    boundary: bool = setting(
        Effect.COLUMNS, "store the distance to a decision boundary", False, adds="boundary_distance"
    )
    entropy: bool = setting(
        Effect.COLUMNS, "store the entropy and the density of all exponents", False, adds="entropy"
    )

    def __post_init__(self) -> None:
        """A job's limits are narrower than a Python caller's."""
        for field in fields(self):
            value, choices = getattr(self, field.name), get_args(field.type)
            if field.metadata.get("ge") and value is not None and not value > 0:
                raise InputError(f"{field.name}={value}: it must be above zero.")
            if choices and isinstance(choices[0], str) and value not in choices:
                raise InputError(f"{field.name}={value!r}: choose one of {', '.join(choices)}.")

    @property
    def columns(self) -> list[str]:
        """The optional columns that are turned on."""
        chosen = (f for f in fields(self) if f.metadata and getattr(self, f.name))
        return [name for f in chosen if (name := f.metadata["json_schema_extra"]["adds"])]
