"""The tables of a store. A release may add columns, but never changes or drops one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import pyarrow as pa

FORMAT_VERSION = 1

_TEXT, _INT, _REAL, _BOOL = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_INTS, _REALS, _SINGLES = pa.list_(_INT), pa.list_(_REAL), pa.list_(pa.float32())
_TIME = pa.timestamp("us", "UTC")
_PARTS = pa.list_(pa.struct({"table": _TEXT, "name": _TEXT, "bytes": _INT, "rows": _INT}))
_DENSITY = pa.list_(pa.struct({"ln_sigma": pa.float32(), "count": pa.float32()}))
_CURVE = pa.list_(pa.struct({"step": _INT, "train": _REAL, "validation": _REAL}))


class Origin(Enum):
    COMPUTED = auto()
    OPTIONAL = auto()
    """It is filled only under some setting. An image's can be added to its stored numbers."""
    INPUT = auto()
    """It says where the input lies tonight, so it is never taken from an earlier run."""
    RUN = auto()
    """Each run derives it anew, without the network."""


class Column(NamedTuple):
    name: str
    type: pa.DataType
    meaning: str
    origin: Origin = Origin.COMPUTED


_OPTIONAL, _INPUT, _RUN = Origin.OPTIONAL, Origin.INPUT, Origin.RUN

COLUMNS = {
    "runs": [
        Column("kind", _TEXT, "The kind of job"),
        Column("started", _TIME, "UTC"),
        Column("finished", _TIME, "UTC. The latest is the job's current run."),
        Column("settings", _TEXT, "JSON: every setting, and what the model decided"),
        Column("versions", _TEXT, "JSON: the libraries' versions"),
        Column("device", _TEXT, "`cpu` or `cuda`; null if there was no work"),
        Column("rows", _INT, "Of the job's main table"),
        Column("computed", _INT, "The rows that this run computed"),
        Column("reused", _INT, "Those from an earlier or an interrupted run"),
        Column("rejected", _INT, "The inputs that gave no row"),
        Column("nodes", _INT, "How many did work"),
        Column("workers", _INT, "How many did work"),
        Column("fingerprint", _TEXT, "Equal for runs whose results can stand in for each other"),
        Column("format_version", _INT, "1"),
        Column("backend", _TEXT, "The back ends that were used"),
        Column("device_name", _TEXT, "The GPUs' models"),
        Column("keep", _INT, "How many of the job's runs, up to this one, are kept"),
        Column("left_out", _INT, "The inputs that `--where` or `--limit` did not take"),
        Column("settings_stamp", _TEXT, "A hash of the settings"),
        Column("input_stamp", _TEXT, "A hash of the inputs' stamps"),
        Column("parts", _PARTS, "The run's files: `table`, `name`, `bytes` and `rows`"),
        Column("effects", _TEXT, "JSON: `numbers`, `columns` or `operational` for each setting"),
        Column("losses", _TEXT, "JSON: what it lacks of the past week's fuller runs"),
        Column("tiles", _INT, "The files of a fit's cloud"),
        Column("blocks", pa.list_(_TEXT), "The network's blocks, in the order of `layer_growth`"),
        Column("lost_nodes", pa.list_(_TEXT), "Those that it lost or dropped, and why"),
    ],
    "lyapunov": [
        Column("path", _TEXT, "Below IMAGES; `shard.tar#name` or `file.parquet#row`", _INPUT),
        Column("label", _TEXT, "The class, always as text", _INPUT),
        Column("stamp", _TEXT, "A hash of the file's place, size and times", _INPUT),
        Column("sha256", _TEXT, "A hash of the content"),
        Column("model", _TEXT, "As it was named"),
        Column("weights_sha256", _TEXT, "A hash of its weights"),
        Column("method_version", _INT, "Raised by a release that changes the numbers"),
        Column("depth", _INT, "The layers that exponents are divided by"),
        Column("log_growth", _REAL, "ln σ₁"),
        Column("relative_log_growth", _REAL, "ln(σ₁ ‖x‖ / ‖h‖)"),
        Column("exponent", _REAL, "ln σ₁ / depth"),
        Column("spectrum", _REALS, "The top k exponents"),
        Column("perturbation_exponent", _REAL, "That of a random direction"),
        Column("converged", _BOOL, "Whether σ₁ is resolved, and is the largest singular value"),
        Column("residual", _REAL, "The solver's, when it ended"),
        Column("iterations", _INT, "Its rounds"),
        Column("layer_growth", _REALS, "ln of the leading direction's norm after each block"),
        Column("predicted", _INT, "The output with the largest logit"),
        Column("margin", _REAL, "The largest logit less the second"),
        Column("features", _SINGLES, "With `--features`: the pooled vector", _OPTIONAL),
        Column("checkpoint", _TEXT, "In a series: the file's name", _RUN),
        Column("step", _INT, "In a series: its step or epoch", _RUN),
        Column("predicted_label", _TEXT, "With `--classes`: the name of `predicted`", _RUN),
        Column("correct", _BOOL, "With `--classes`; null for a label that they lack", _RUN),
        Column("boundary_distance", _REAL, "With `--boundary`: to another class", _OPTIONAL),
        Column("confidence", _REAL, "The largest softmax probability", _OPTIONAL),
        Column("label_probability", _REAL, "With `--classes`: that of its own class", _OPTIONAL),
        Column("label_outputs", _INTS, "With `--classes`: the outputs of its own class", _OPTIONAL),
        Column("layer_noise_growth", _REALS, "ln of a random direction's norm after each block"),
        Column("entropy", _REAL, "With `--entropy`: Σ max(log₂ σ, 0) / depth", _OPTIONAL),
        Column("entropy_error", _REAL, "With `--entropy`: its 95% half-width", _OPTIONAL),
        Column("expanding", _REAL, "With `--entropy`: how many σ are above 1", _OPTIONAL),
        Column("stable_rank", _REAL, "With `--entropy`: Σ σ² / σ₁²", _OPTIONAL),
        Column("density", _DENSITY, "With `--entropy`: `ln_sigma` and `count`, by bin", _OPTIONAL),
    ],
    "lyapunov_classes": [
        Column("label", _TEXT, "Null labels form one class"),
        Column("count", _INT, "The images with a finite, converged exponent"),
        Column("excluded", _INT, "The others"),
        Column("mean", _REAL, "Of `exponent`"),
        Column("variance", _REAL, "Of `exponent`, divided by n − 1"),
        Column("min", _REAL, "Of `exponent`"),
        Column("median", _REAL, "Of `exponent`"),
        Column("max", _REAL, "Of `exponent`"),
        Column("ci_low", _REAL, "The mean's 95% Student-t interval; null for a class of one"),
        Column("ci_high", _REAL, "Its other end"),
        Column("perturbation_mean", _REAL, "Of `perturbation_exponent`"),
        Column("perturbation_variance", _REAL, "Of `perturbation_exponent`"),
        Column("accuracy", _REAL, "With `--classes`", _OPTIONAL),
        Column("median_boundary_distance", _REAL, "With `--boundary`", _OPTIONAL),
        Column("checkpoint", _TEXT, "In a series", _OPTIONAL),
        Column("step", _INT, "In a series", _OPTIONAL),
        Column("mean_entropy", _REAL, "With `--entropy`", _OPTIONAL),
        Column("mean_expanding", _REAL, "With `--entropy`", _OPTIONAL),
        Column("mean_stable_rank", _REAL, "With `--entropy`", _OPTIONAL),
    ],
    "fits": [
        Column("fit_id", _TEXT, "As in `points`"),
        Column("label", _TEXT, "The class, under `--per-class`"),
        Column("status", _TEXT, "`fitted`, `applied`, or why it is neither"),
        Column("points", _INT, "How many it has"),
        Column("dim", _INT, "Its number of flows"),
        Column("fields", _TEXT, "Their family"),
        Column("columns", pa.list_(_TEXT), "The coordinates' names"),
        Column("radius", _REAL, "The points' root-mean-square radius"),
        Column("train_error", _REAL, "The mean distance over that whole split"),
        Column("validation_error", _REAL, "The mean distance over that whole split"),
        Column("test_error", _REAL, "The mean distance over that whole split"),
        Column("pca_error", _REAL, "PCA's, with `dim` components, on the test split"),
        Column("flow_error", _REAL, "The decoder's largest gap from a tight float64 solve"),
        Column("history", _CURVE, "The learning curve: `step`, `train` and `validation`"),
        Column("model_path", _TEXT, "Relative to DIR, for `load_manifold` or `--manifold`"),
        Column("charts", _INT, "An atlas's charts", _OPTIONAL),
        Column("charts_reused", _INT, "Those taken over from the last run"),
        Column("crs", _TEXT, "The system that it works in: a code such as `EPSG:2994`, or WKT"),
        Column("p95_error", _REAL, "A percentile of the distance, on the test split"),
        Column("p99_error", _REAL, "A percentile of the distance, on the test split"),
        Column("local_pca_error", _REAL, "Local PCA's held-out error, from a sample"),
        Column("input_crs", _TEXT, "The system of its first file, which exports are in"),
        Column("unit", _TEXT, "Of every length, such as `m`; null if no system says", _OPTIONAL),
        Column("vertical_rmse", _REAL, "Of terrain: that of `dz`, on the test split", _OPTIONAL),
        Column("covered", _REAL, "Of a surface: the test split's `covered` share", _OPTIONAL),
        Column(
            "disagreement", _TEXT, "Where two files give the ground different heights", _OPTIONAL
        ),
        Column("periods", _REALS, "Of a closed orbit: each flow's period, or null", _OPTIONAL),
        Column("intrinsic_dimension", _REAL, "Of its points; null if they are too few to say"),
        Column("test_points", _INT, "How many `test_error` is the mean of"),
        Column("beats_pca", _BOOL, "Whether they show it closer than PCA, beyond chance"),
        Column("behind_local_pca", _BOOL, "Whether they show local PCA closer by over a tenth"),
    ],
    "points": [
        Column("fit_id", _TEXT, "Its manifold"),
        Column("source", _TEXT, "Its file", _INPUT),
        Column("row", _INT, "Its row there, from 0", _INPUT),
        Column("id", _TEXT, "With `--id`", _INPUT),
        Column("label", _TEXT, "With `--label` or `--labels`", _INPUT),
        Column("split", _TEXT, "`train`, `validation`, `test`, or `applied` under `--manifold`"),
        Column("coordinates", _REALS, "x; null under `--points errors`", _OPTIONAL),
        Column("times", _REALS, "a(x); null under `--points errors`", _OPTIONAL),
        Column("reconstruction", _REALS, "G(x); null under `--points errors`", _OPTIONAL),
        Column("error", _REAL, "Its distance from G(x)"),
        Column("pca_error", _REAL, "Its distance from PCA's subspace"),
        Column("nearest_class", _TEXT, "When a per-class set of manifolds is applied"),
        Column("chart", _INT, "Its chart in an atlas"),
        Column("signed_error", _REAL, "`error` with a surface's side: positive above terrain"),
        Column("covered", _BOOL, "Whether it lies over the scan; if not, it has no side or `dz`"),
        Column("dz", _REAL, "Its height above a surface, measured vertically"),
        Column("cross_fitted_error", _REAL, "In a small fit: its distance from a fit without it"),
    ],
    "point_classes": [
        Column("label", _TEXT, "Null labels form one class"),
        Column("count", _INT, "Its points"),
        Column("mean_error", _REAL, "Over all of them"),
        Column("median_error", _REAL, "Over all of them"),
        Column("p95_error", _REAL, "Over all of them"),
        Column("max_error", _REAL, "Over all of them"),
        Column("test_error", _REAL, "The mean over the held-out ones"),
        Column("pca_error", _REAL, "PCA's, over the held-out ones"),
        Column("test_p95_error", _REAL, "Over the held-out ones, as `fits.p95_error` is"),
        Column("uncovered", _INT, "Its points that lie outside the scan", _OPTIONAL),
        Column("intrinsic_dimension", _REAL, "Of its points; null if they are too few to say"),
    ],
    "volumes": [
        Column("since", _TEXT, "The run that this fit's surface is compared with"),
        Column("fill", _REAL, "The volume gained, in the regions that changed"),
        Column("cut", _REAL, "The volume lost, likewise; it is positive"),
        Column("net", _REAL, "The integral of the change in height, over `area`"),
        Column("net_uncertainty", _REAL, "Its 95% half-width"),
        Column("area", _REAL, "That which both scans cover"),
        Column("unit", _TEXT, "Of length"),
        Column("regions", _INT, "How many changed"),
        Column("shift", _REALS, "In x, y and z, if the scans look misregistered"),
        Column("bounds", _REALS, "West, south, east and north of `map`, in `fits.crs`"),
        Column("map", pa.list_(_SINGLES), "The report's map of the regions, north first"),
        Column("unmeasured", _TEXT, "Why the change could not be measured; all else is then null"),
        Column("unseen_area", _REAL, "The part of `area` in which a scan was bridged"),
        Column("tilt", _REALS, "The slopes in x and y, if stable ground has tilted"),
    ],
    "regions": [
        Column("x", _REAL, "Its centre, in `fits.input_crs`"),
        Column("y", _REAL, "Its centre, in `fits.input_crs`"),
        Column("area", _REAL, "Out to its toe"),
        Column("volume", _REAL, "Negative for a cut"),
        Column("volume_uncertainty", _REAL, "Its 95% half-width"),
        Column("peak", _REAL, "The largest change in height"),
        Column("unseen_area", _REAL, "The part of `area` in which a scan was bridged"),
    ],
    "ensemble": [
        Column("activation", _TEXT, "`tanh` or `relu`"),
        Column("width", _INT, "Of every layer"),
        Column("variance", _REAL, "Width × the variance of one weight"),
        Column("exponent", _REAL, "The largest, averaged over the networks"),
        Column("standard_error", _REAL, "Of that average"),
        Column("spectrum", _REALS, "The exponents, averaged likewise"),
        Column("mean_field", _REAL, "The exponent at infinite width"),
    ],
    "rejects": [
        Column("source", _TEXT, "The file"),
        Column("row", _INT, "The row in it, if it has rows"),
        Column("reason", _TEXT, "It starts with its kind, as in `corrupt or truncated: …`"),
        Column("stamp", _TEXT, "Set if the reason holds until the file changes"),
        Column("is_image", _BOOL, "False for a file that was never meant as an image"),
        Column("checkpoint", _TEXT, "In a series"),
    ],
    "findings": [
        Column("topic", _TEXT, "What it is about, such as `accuracy`"),
        Column("level", _TEXT, "`regressed`, `changed` or `ok`"),
        Column("headline", _TEXT, "The finding in a few words"),
        Column("detail", _TEXT, "Its evidence"),
        Column("numbers", _TEXT, "JSON: the numbers in those words"),
    ],
    "checks": [
        Column("name", _TEXT, "As in the jobs file"),
        Column("passed", _BOOL, "Whether its query ran, and returned no rows"),
        Column("rows", _INT, "How many it returned; null if it raised an error"),
        Column("example", _TEXT, "The first of them, or the error"),
        Column("query", _TEXT, "Its SQL"),
        Column("ran", _TIME, "UTC"),
    ],
}

COMPUTED_WITH = {"entropy": ("entropy_error", "expanding", "stable_rank", "density")}
"""The optional columns of an image that come and go with another."""

UNLISTED = ("runs", "findings", "checks")
"""The tables that are not among a run's `parts`. The last two are written once it is published, and
`checks` again when one is edited."""


def schema_of(columns: Sequence[Column]) -> pa.Schema:
    return pa.schema((column.name, column.type) for column in columns)


PARTITIONS = pa.schema({"job": _TEXT, "run_id": _TEXT})
SCHEMAS = {table: schema_of(columns) for table, columns in COLUMNS.items()}


def names_of(table: str, *origins: Origin) -> list[str]:
    return [column.name for column in COLUMNS.get(table, ()) if column.origin in origins]


def conform(columns: pa.Table | Mapping[str, Any], schema: pa.Schema) -> pa.Table:
    """The columns under `schema`: in its order and types, and null where they are missing."""
    table = columns if isinstance(columns, pa.Table) else pa.table(dict(columns))
    if undeclared := [name for name in table.column_names if name not in schema.names]:
        raise ValueError(f"The schema does not declare {', '.join(undeclared)}.")
    arrays = [
        table[field.name].cast(field.type)
        if field.name in table.column_names
        else pa.nulls(len(table), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def table_of(name: str, rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    if undeclared := {key for row in rows for key in row} - set(SCHEMAS[name].names):
        raise ValueError(f"The schema does not declare {', '.join(sorted(undeclared))}.")
    return pa.Table.from_pylist(list(rows), SCHEMAS[name])
