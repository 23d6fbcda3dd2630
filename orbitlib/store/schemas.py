"""The tables of a store. A release may add columns, but never changes or drops one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

FORMAT_VERSION = 1

_TEXT, _INT, _REAL = pa.string(), pa.int64(), pa.float64()
_REALS, _SINGLES = pa.list_(_REAL), pa.list_(pa.float32())
_TIME = pa.timestamp("us", "UTC")


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(columns.items())


PARTITIONS = _schema(job=_TEXT, run_id=_TEXT)

SCHEMAS = {
    "runs": _schema(
        kind=_TEXT,
        started=_TIME,
        finished=_TIME,
        settings=_TEXT,
        versions=_TEXT,
        device=_TEXT,
        rows=_INT,
        computed=_INT,
        reused=_INT,
        rejected=_INT,
        nodes=_INT,
        workers=_INT,
        fingerprint=_TEXT,
        format_version=_INT,
        backend=_TEXT,
        device_name=_TEXT,
        keep=_INT,
        left_out=_INT,
        settings_stamp=_TEXT,
        input_stamp=_TEXT,
        parts=pa.list_(pa.struct(_schema(table=_TEXT, name=_TEXT, bytes=_INT, rows=_INT))),
    ),
    "lyapunov": _schema(
        path=_TEXT,
        label=_TEXT,
        stamp=_TEXT,
        sha256=_TEXT,
        model=_TEXT,
        weights_sha256=_TEXT,
        method_version=_INT,
        depth=_INT,
        log_growth=_REAL,
        relative_log_growth=_REAL,
        exponent=_REAL,
        spectrum=_REALS,
        perturbation_exponent=_REAL,
        converged=pa.bool_(),
        residual=_REAL,
        iterations=_INT,
        layer_growth=_REALS,
        predicted=_INT,
        margin=_REAL,
        features=_SINGLES,
        checkpoint=_TEXT,
        step=_INT,
        predicted_label=_TEXT,
        correct=pa.bool_(),
        boundary_distance=_REAL,
    ),
    "lyapunov_classes": _schema(
        label=_TEXT,
        count=_INT,
        excluded=_INT,
        mean=_REAL,
        variance=_REAL,
        min=_REAL,
        median=_REAL,
        max=_REAL,
        ci_low=_REAL,
        ci_high=_REAL,
        perturbation_mean=_REAL,
        perturbation_variance=_REAL,
        accuracy=_REAL,
        median_boundary_distance=_REAL,
        checkpoint=_TEXT,
        step=_INT,
    ),
    "fits": _schema(
        fit_id=_TEXT,
        label=_TEXT,
        status=_TEXT,
        points=_INT,
        dim=_INT,
        fields=_TEXT,
        columns=pa.list_(_TEXT),
        radius=_REAL,
        train_error=_REAL,
        validation_error=_REAL,
        test_error=_REAL,
        pca_error=_REAL,
        flow_error=_REAL,
        history=pa.list_(pa.struct(_schema(step=_INT, train=_REAL, validation=_REAL))),
        model_path=_TEXT,
        charts=_INT,
        charts_reused=_INT,
        crs=_TEXT,
        p95_error=_REAL,
        p99_error=_REAL,
        local_pca_error=_REAL,
    ),
    "points": _schema(
        fit_id=_TEXT,
        source=_TEXT,
        row=_INT,
        id=_TEXT,
        label=_TEXT,
        split=_TEXT,
        coordinates=_REALS,
        times=_REALS,
        reconstruction=_REALS,
        error=_REAL,
        pca_error=_REAL,
        nearest_class=_TEXT,
        chart=_INT,
        signed_error=_REAL,
    ),
    "point_classes": _schema(
        label=_TEXT,
        count=_INT,
        mean_error=_REAL,
        median_error=_REAL,
        p95_error=_REAL,
        max_error=_REAL,
        test_error=_REAL,
        pca_error=_REAL,
    ),
    "ensemble": _schema(
        activation=_TEXT,
        width=_INT,
        variance=_REAL,
        exponent=_REAL,
        standard_error=_REAL,
        spectrum=_REALS,
        mean_field=_REAL,
    ),
    "rejects": _schema(
        source=_TEXT, row=_INT, reason=_TEXT, stamp=_TEXT, is_image=pa.bool_(), checkpoint=_TEXT
    ),
}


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
