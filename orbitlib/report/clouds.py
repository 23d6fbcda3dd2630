"""3-D views of a fit run: a sample of its points, its manifolds, and the worst-fitted points."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.report.cards import (
    GREY,
    ORANGE,
    Limits,
    axis,
    card,
    chart,
    dots,
    note,
    table,
    views,
)
from orbitlib.store.query import dataset
from orbitlib.verdict.files import SCANNED_VALUES
from orbitlib.verdict.phrases import name, sentences
from orbitlib.verdict.run_tables import Row, RunTables

_WORST = 15
_SAMPLE_VALUES = 6_000_000
_TRIANGLES_A_POINT = 5
_COLOURED_CLASSES = 10
_HUES = (215, 30, 150, 345, 265, 55, 190)
_LAMP = np.array([-0.6, 0.5, 0.62])


def cloud_cards(tables: RunTables, fits: list[Row], limits: Limits) -> Iterator[Row]:
    """A view of each of `fits`, and one of all the classes if there are several."""
    if not fits:
        return
    tables.create(
        "worst",
        f"""
        SELECT row_number() OVER (ORDER BY farthest DESC, source, row) AS rank, * FROM (
            SELECT *, coalesce(cross_fitted_error, error) AS farthest FROM points
            WHERE isfinite(farthest) ORDER BY farthest DESC, source, row LIMIT {_WORST})
        """,
    )
    size = limits.points // len(fits)
    _sample(tables, fits, size, limits.points // 2)
    scenes, planes = [], []
    for fit in fits:
        title, own = name(fit["label"]) if fits[1:] else "the fit", {"id": fit["fit_id"]}
        points = tables.table("FROM sample WHERE fit_id = $id AND draw < own_rate", **own)
        worst = tables.table("FROM worst WHERE fit_id = $id AND coordinates NOT NULL", **own)
        scenes.append((title, _fit_scene(tables, fit, points, worst, size)))
        if len(points) and not fit["charts"]:
            planes.append((title, [_times(points[: limits.dots])]))
    everything = tables.table("FROM sample WHERE draw < rate")
    if len(pc.unique(everything["label"])) > 1:
        worst = tables.table("FROM worst WHERE coordinates NOT NULL")
        scenes.insert(0 if fits[1:] else 1, ("all classes", _class_scene(everything, worst, fits)))
    caption = "Drag to turn it. Press a name in the legend to show or hide its part."
    yield card("The cloud and its fit", caption, views("Show", scenes), wide=True)
    yield from _worst_points(tables)
    if planes:
        caption = "Where the encoder puts each point along the first flows."
        yield card("Times", caption, views("Class", planes))


def _sample(tables: RunTables, fits: list[Row], size: int, overall: int) -> None:
    """Make the table `sample`. Its rows with a `draw` below `rate` are about `overall` points of
    the whole cloud, and those below `own_rate` about `size` of one of `fits`.

    A cloud of more than `SCANNED_VALUES` coordinates is read from evenly spaced parts only.
    """
    first = tables.rows("SELECT len(coordinates) AS width FROM points LIMIT 1")
    width, count = (first and first[0]["width"]) or 1, tables.run.rows or 1
    stride = math.ceil(count * width / SCANNED_VALUES)
    parts = tables.store.parts("points", tables.run)
    tables.connection.register("spaced", dataset("points", parts[::stride]))
    scale = min(stride, len(parts)) * min(1, _SAMPLE_VALUES / width / (size * len(fits)))
    rates = {fit["fit_id"]: scale * size / (fit["points"] or count) for fit in fits}
    tables.connection.execute(
        """
        CREATE OR REPLACE TEMP TABLE sample AS
        SELECT fit_id, label, coordinates, times, error, $rate::DOUBLE AS rate,
               hash(source, row) % 1000000007 / 1000000007 AS draw,
               $rates[list_position($ids, fit_id)] AS own_rate
        FROM spaced WHERE coordinates NOT NULL AND draw < greatest(rate, own_rate) ORDER BY draw
        """,
        {"rate": scale * overall / count, "ids": list(rates), "rates": list(rates.values())},
    )


def _matrix(lists: pa.ChunkedArray) -> np.ndarray:
    return np.array(pc.list_flatten(lists), float).reshape(len(lists), -1)


class _Frame:
    """Three axes for a cloud: its own columns, or above three its principal components.

    WebGL has seven digits, too few for a survey's coordinates, so far columns get a near origin.
    """

    def __init__(self, cloud: np.ndarray, columns: list[str] | None) -> None:
        width, self.caption = cloud.shape[1], ""
        self.step = 10.0 ** math.floor(math.log10(np.ptp(cloud, axis=0).max() or 1))
        if width > 3:
            from sklearn.utils.extmath import randomized_svd

            self.origin = cloud.mean(0)
            _, values, directions = randomized_svd(cloud - self.origin, 3, random_state=0)
            self.basis = np.pad(directions, ((0, 3 - len(directions)), (0, 0))).T
            self.titles = [f"component {number}" for number in (1, 2, 3)]
            shown = np.square(values).sum() / (np.square(cloud - self.origin).sum() or 1)
            self.caption = (
                f"The axes, three of {width:,} dimensions, hold {shown:.1%} of the variance"
            )
            return
        corner = np.floor(cloud.min(0) / self.step) * self.step
        self.origin = np.where(np.abs(corner) > 20 * self.step, corner, 0)
        self.basis = np.eye(width, 3)
        names = columns if columns and len(columns) == width else list("xyz"[:width])
        names = [f"column {each}" if each.isdigit() else each for each in names]
        self.titles = [
            f"{column} {'−' if start > 0 else '+'} {abs(start):,.12g}" if start else column
            for column, start in zip(names, self.origin, strict=True)
        ] + [""] * (3 - width)

    def place(self, points: np.ndarray) -> Row:
        digits = 4 - round(math.log10(self.step))
        placed = ((points - self.origin) @ self.basis).round(digits)
        return dict(zip("xyz", placed.T, strict=True))

    def dots(self, title: str, points: np.ndarray, size: float = 2, **marker: object) -> Row:
        trace = {"type": "scatter3d", "mode": "markers", "name": title}
        return trace | self.place(points) | {"marker": {"size": size, **marker}}

    def scene(self, traces: list[Row], worst: pa.Table, *notes: str) -> list[Row]:
        """The traces to scale, with the `worst` points numbered as in their table."""
        numbers = []
        if len(worst):
            marks = self.dots("worst points", _matrix(worst["coordinates"]), 4, color=ORANGE)
            marks["text"] = [str(rank) for rank in worst["rank"].to_pylist()]
            keys = ("text", "x", "y", "z")
            numbers = [{key: marks[key][n] for key in keys} for n in range(len(worst))]
            traces = [*traces, marks]
        ends = np.array([np.concatenate([trace[key] for trace in traces]) for key in "xyz"])
        middles, spans = (ends.min(1) + ends.max(1)) / 2, np.ptp(ends, axis=1)
        spans = 1.04 * np.maximum(spans, spans.max() / 10 or 1)
        scene: Row = {"aspectratio": dict(zip("xyz", 1.4 * spans / spans.max(), strict=True))}
        scene["annotations"] = numbers
        for key, title, middle, span in zip("xyz", self.titles, middles, spans, strict=True):
            reach, ticks = [middle - span / 2, middle + span / 2], round(2 + 5 * span / spans.max())
            scene[f"{key}axis"] = axis(title, range=reach, nticks=ticks)
        figure = {"data": traces, "layout": {"scene": scene, "height": 540, "showlegend": True}}
        return [{"chart": figure}, note(sentences(self.caption, *notes))]


def _fit_scene(
    tables: RunTables, fit: Row, points: pa.Table, worst: pa.Table, size: int
) -> list[Row]:
    traces, notes, shape = [], [], None
    try:
        shape = _shape(tables.store.root / fit["model_path"], size)
    except (InputError, OSError) as error:
        notes.append(f"The fit is not drawn. {error}")
    if len(points):
        cloud = _matrix(points["coordinates"])
        notes.append(f"It holds {len(points):,} of {fit['points']:,} points")
    elif shape:
        cloud = shape.nodes
        notes.append("This run kept no coordinates (--points), so the fit is shown alone")
    else:
        return [note(sentences(*notes))]
    frame, is_surface = _Frame(cloud, fit["columns"]), bool(shape and len(shape.triangles))
    if shape and is_surface:
        surface = _surface(frame.place(shape.nodes), shape.triangles, shape.charts)
        traces.append(surface | {"opacity": 1 if fit["charts"] else 0.5})
        notes += ["Each patch of colour is a chart"] if fit["charts"] else []
    elif shape:
        traces.append(frame.dots("points of the fit", shape.nodes, 1.5, color=GREY))
    if len(points):
        errors = points["error"].to_numpy()
        bar = {"title": {"text": "error"}, "thickness": 10, "len": 0.6, "outlinewidth": 0}
        scale = {"colorscale": "Viridis", "cmin": 0, "cmax": np.nanquantile(errors, 0.98)}
        shown = frame.dots("points", cloud, color=errors, colorbar=bar, **scale)
        # An atlas lies so close to its points that each would hide the other.
        traces.append(shown | {"visible": "legendonly" if fit["charts"] and is_surface else True})
    return frame.scene(traces, worst, *notes)


class _Shape(NamedTuple):
    nodes: np.ndarray
    triangles: np.ndarray
    charts: np.ndarray
    """That of each triangle."""


def _shape(file: Location, size: int) -> _Shape:
    """A saved fit's mesh if it is a surface of few enough triangles, and otherwise points on it."""
    # This brings in torch, which a report without manifolds need not wait for.
    from orbitlib.manifold import load_manifold

    model, shapes, nodes, triangles = load_manifold(file), [], 0, 0
    for piece in model.pieces(size / 2) if model.dim_ == 2 else ():
        charts = piece.charts[piece.triangles[:, 0]]
        shapes.append(_Shape(piece.vertices, piece.triangles + nodes, charts))
        nodes, triangles = nodes + len(piece.vertices), triangles + len(piece.triangles)
        if triangles > _TRIANGLES_A_POINT * size:
            break
    if 0 < triangles <= _TRIANGLES_A_POINT * size:
        return _Shape(*map(np.concatenate, zip(*shapes, strict=True)))
    return _Shape(model.sample(size // 4, random_state=0), np.empty((0, 3)), np.empty(0))


def _surface(nodes: Row, triangles: np.ndarray, charts: np.ndarray) -> Row:
    """Each chart has a hue. The shading is ours, since Plotly's shows no relief on terrain."""
    first, second, third = np.column_stack(list(nodes.values()))[triangles.T]
    normals = np.cross(second - first, third - first)
    light = np.abs(normals @ _LAMP) / (np.linalg.norm(normals, axis=1) + 1e-300)
    scale = [
        [(number + end) / len(_HUES), f"hsl({hue},55%,{lightness}%)"]
        for number, hue in enumerate(_HUES)
        for end, lightness in ((0, 30), (1, 86))
    ]
    return {
        "type": "mesh3d",
        "name": "the fit",
        **nodes,
        **dict(zip("ijk", triangles.T, strict=True)),
        "intensity": (charts % len(_HUES) + light.clip(0.01, 0.99)).round(2),
        "intensitymode": "cell",
        "colorscale": scale,
        "cmin": 0,
        "cmax": len(_HUES),
        "showscale": False,
        "showlegend": True,
        "lighting": {"ambient": 1, "diffuse": 0, "specular": 0},
    }


def _class_scene(points: pa.Table, worst: pa.Table, fits: list[Row]) -> list[Row]:
    cloud = _matrix(points["coordinates"])
    labels = np.array([name(label) for label in points["label"].to_pylist()], object)
    frame = _Frame(cloud, fits[0]["columns"])
    largest = [label for label, _ in Counter(labels).most_common(_COLOURED_CLASSES)]
    traces = [frame.dots(label, cloud[labels == label]) for label in largest]
    if (others := ~np.isin(labels, np.array(largest, object))).any():
        traces.append(frame.dots("other classes", cloud[others], color=GREY))
    return frame.scene(traces, worst, f"It holds a sample of {len(cloud):,} points")


def _times(points: pa.Table) -> Row:
    """A curve has one time, so its points are spread upwards by their error."""
    times = _matrix(points["times"]).T
    upward, values = "error", points["error"].to_numpy()
    if len(times) > 1:
        upward, values = "time along flow 2", times[1]
    labels = [label or "" for label in points["label"].to_pylist()]
    return chart(
        [dots("points", times[0], values, size=3, text=labels)], "time along flow 1", upward
    )


def _worst_points(tables: RunTables) -> Iterator[Row]:
    rows = tables.rows(
        """
        SELECT rank AS "Point", cross_fitted_error AS "Cross-fitted error", error AS "Error",
               signed_error AS "Signed",
               pca_error AS "PCA's error", source AS "Source", row::TEXT AS "Row", id AS "Id",
               label AS "Class", nearest_class AS "Nearest class", chart AS "Chart",
               split AS "Split"
        FROM worst ORDER BY rank
        """
    )
    if rows:
        caption = "Outliers, or places that the fit misses, numbered as in the view."
        if any(row["Cross-fitted error"] is not None for row in rows):
            caption += " A cross-fitted error, from a fit without the point, decides its rank."
        yield card("Worst-fitted points", caption, table(rows), wide=True)
