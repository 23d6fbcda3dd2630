"""3-D views of a fit run: sampled points and the fitted manifold, in whole screen units."""

from __future__ import annotations

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.errors import InputError
from orbitlib.report.sampling import matrix_of, sample_points
from orbitlib.report.surfaces import MESHED_CHARTS, Wireframe, wireframe
from orbitlib.verdict.run_tables import Row, RunTables

RADIUS = 1000
_SAMPLE_VALUES = 6_000_000
_COLOURS = 10


def build_scenes(
    tables: RunTables, overall: Row, fits: list[Row], outlying: float, limit: int, worst: list[Row]
) -> list[Row]:
    """One scene for each of `fits`, after one of the whole cloud if there is a fit per class.

    A scene's `outliers` are those of its points that are among the `worst`, at these `ranks`.
    """
    if not fits:
        return []
    first = tables.rows("SELECT len(coordinates) AS width FROM points LIMIT 1")
    width = first[0]["width"] if first else None
    size, count = min(limit, _SAMPLE_VALUES // (width or 1)), max(overall["points"], 1)
    per_class = overall["fits"] > 1
    rate = size / (2 if per_class else 1) / count
    rates = {fit["fit_id"]: size / len(fits) / max(fit["points"] or count, 1) for fit in fits}
    parts = tables.store.parts("points", tables.run) if width else []
    sample = sample_points(parts, count * (width or 1), width or 1, rate, rates, outlying)
    errors = sample.rows["error"].to_numpy()
    outliers = np.isfinite(errors) & (errors > outlying)
    ranks = {(point["source"], point["row"]): rank for rank, point in enumerate(worst, 1)}
    notes = []
    if not width:
        notes.append("This run kept no coordinates (--points), so the fit is shown alone.")
    if sample.parts_read < sample.parts:
        notes.append(f"Points come from {sample.parts_read} of the run's {sample.parts} files.")

    scenes, wires = [], []
    for fit in fits:
        own = pc.equal(sample.rows["fit_id"], fit["fit_id"]).fill_null(False).to_numpy()
        rows = sample.rows.filter(own & (outliers | (sample.draws < rates[fit["fit_id"]])))
        times = matrix_of(rows["times"], fit["dim"] or 1)
        wire, remarks = _wire(tables, fit, times, max(500, limit // len(fits)))
        wires += wire
        scene = _scene(rows, width, wire, outlying, ranks)
        scene["times"] = None if fit["charts"] else _plane(times)
        scenes.append(scene | {"label": fit["label"], "dim": fit["dim"], "notes": notes + remarks})
        scenes[-1] |= {"whole": False, "total": fit["points"]}
    if per_class and width:
        rows = sample.rows.filter(outliers | (sample.draws < rate))
        drawn = wires if len(fits) + overall["too_small"] == overall["fits"] else []
        whole = {"whole": True, "total": overall["points"], "times": None, "notes": notes}
        scenes.insert(0, _scene(rows, width, drawn, outlying, ranks) | whole)
    names = fits[0]["columns"]
    return [scene | {"axes": names if names and len(names) <= 3 else None} for scene in scenes]


def _wire(
    tables: RunTables, fit: Row, times: np.ndarray, triangles: int
) -> tuple[list[Wireframe], list[str]]:
    if not fit["model_path"]:
        return [], []
    try:
        wire = wireframe(tables.store.root / fit["model_path"], times, triangles)
    except (InputError, OSError) as error:
        return [], [f"The fitted manifold is not drawn. {error}"]
    if fit["charts"] and not len(wire.vertices):
        return [], [f"An atlas is drawn only up to two flows and {MESHED_CHARTS:,} charts."]
    sliced = "The surface is a slice along the first two flows, the others at their medians."
    return [wire], [sliced] if times.shape[1] > 2 else []


def _scene(
    rows: pa.Table,
    width: int | None,
    wires: list[Wireframe],
    outlying: float,
    ranks: dict[tuple[str, int], int],
) -> Row:
    width = width or (wires[0].vertices.shape[1] if wires else 3)
    points = matrix_of(rows["coordinates"], width)
    vertices = np.concatenate([np.empty((0, width)), *(wire.vertices for wire in wires)])
    starts = np.cumsum([0, *(len(wire.vertices) for wire in wires)])
    edges = [wire.edges + start for wire, start in zip(wires, starts, strict=False)]
    triangles = [wire.triangles + start for wire, start in zip(wires, starts, strict=False)]
    placed, shown = place(np.concatenate([points, vertices]), len(points) or len(vertices))
    labels, errors = rows["label"].to_pylist(), rows["error"].to_numpy()
    legend = [label for label, _ in Counter(labels).most_common(_COLOURS)]
    colours = {label: index for index, label in enumerate(legend)}
    known = errors[np.isfinite(errors)]
    top = float(np.quantile(known, 0.98)) if len(known) else 0.0
    levels = np.nan_to_num(errors / (top or 1), nan=1).clip(0, 1)
    outliers = np.flatnonzero(np.isfinite(errors) & (errors > outlying))
    names = rows.take(outliers).select(["source", "row"]).to_pylist()
    has_charts = rows["chart"].null_count < len(rows)
    return {
        "points": placed[: len(points)].ravel(),
        "vertices": placed[len(points) :].ravel(),
        "edges": np.concatenate([np.empty((0, 2), int), *edges]).ravel(),
        "triangles": np.concatenate([np.empty((0, 3), int), *triangles]).ravel(),
        "triangle_charts": np.concatenate([np.empty(0, int), *(wire.charts for wire in wires)]),
        "charts": rows["chart"].fill_null(0).to_numpy() if has_charts else None,
        "levels": (levels * 63).round().astype(int),
        "top_error": top,
        "outliers": outliers,
        "ranks": [ranks.get((name["source"], name["row"])) for name in names],
        "legend": legend,
        "colours": [colours.get(label, _COLOURS) for label in labels] if len(legend) > 1 else None,
        "width": width,
        "variance_shown": shown,
    }


def place(points: np.ndarray, leading: int) -> tuple[np.ndarray, float | None]:
    """Three integer coordinates for each point, such that most of the `leading` lie within RADIUS.

    Above three dimensions they are those points' principal components, whose share of the variance
    is returned too.
    """
    if not leading:
        return np.empty((0, 3), int), None
    centred = np.nan_to_num(points - np.nanmean(points[:leading], axis=0), posinf=0, neginf=0)
    shown = None
    if centred.shape[1] > 3:
        cloud = centred[:leading]
        # Subspace iteration: a full SVD of thousands of 2,048-D points would take many seconds.
        basis = np.random.default_rng(0).normal(size=(cloud.shape[1], min(12, cloud.shape[1])))
        for _ in range(5):
            basis = np.linalg.qr(cloud.T @ (cloud @ basis))[0]
        reduced = cloud @ basis
        energy, turn = np.linalg.eigh(reduced.T @ reduced)
        shown = float(energy[-3:].sum() / (np.square(cloud).sum() or 1))
        centred = centred @ (basis @ turn[:, :-4:-1])
    centred = np.pad(centred, ((0, 0), (0, 3 - centred.shape[1])))
    centred -= np.quantile(centred[:leading], [0.005, 0.995], axis=0).mean(0)
    reach = np.quantile(np.linalg.norm(centred[:leading], axis=1), 0.995) or 1
    return (centred / reach * RADIUS).clip(-1e6, 1e6).round().astype(int), shown


def _plane(times: np.ndarray) -> Row | None:
    """The first two times, each as whole steps above its least value."""
    times = times[:, :2]
    if not len(times) or not np.isfinite(times).all():
        return None
    low, step = times.min(0), np.ptp(times, axis=0) / 999
    steps = ((times - low) / np.where(step > 0, step, 1)).round().astype(int)
    return {"low": low, "step": step, "steps": steps.T}
