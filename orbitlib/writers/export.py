"""Choose the run and the format, and write the file whole or not at all."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from orbitlib import crs
from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.readers.clouds.sources import list_files
from orbitlib.store.layout import Run, Store
from orbitlib.store.summaries import run_rows
from orbitlib.writers import csv, las, meshes, ply
from orbitlib.writers.points import Points

POINT_FORMATS: dict[str, Callable[[Path, Points], None]] = {
    ".laz": partial(las.write, compressed=True),
    ".las": las.write,
    ".ply": ply.write,
    ".csv": csv.write,
}
MESH_FORMATS = {".ply": meshes.write_ply, ".obj": meshes.write_obj}


def export_fit(store: Store, name: str | None, output: Location, mesh: bool = False) -> int:
    """Write a job's or a run's points, or else its surface. Returns their number, or its
    triangles'. Beside a format that has no place for the reference system goes a .prj file."""
    run = _run(store, name)
    _check_output(output, run, MESH_FORMATS if mesh else POINT_FORMATS)
    count, system = (_write_mesh if mesh else _write_points)(store, run, output)
    if (wkt := crs.wkt_of(system)) and output.suffix not in (".las", ".laz"):
        sidecar = output.at(f"{posixpath.splitext(output.path)[0]}.prj")
        if not sidecar.exists() or crs.differ(
            system, crs.normalised(sidecar.read().decode("utf-8-sig", "replace"))
        ):
            sidecar.write(wkt.encode())
    return count


def _run(store: Store, name: str | None) -> Run:
    jobs = sorted({run.job for run in store.runs() if run.kind == "fit"})
    if name is None and len(jobs) != 1:
        raise InputError(f"Choose a fit with --job. {store.root} has {', '.join(jobs) or 'none'}.")
    if (run := store.find(name or jobs[0])).kind != "fit":
        raise InputError(f'"{name}" is a {run.kind} job. Export a fit, or use orbit query.')
    return run


def _check_output(output: Location, run: Run, suffixes: Collection[str]) -> None:
    if output.suffix not in suffixes or output.is_folder():
        what = "a mesh" if suffixes is MESH_FORMATS else "points"
        raise InputError(f"{output}: for {what}, give a file that ends in {', '.join(suffixes)}.")
    sources = [Location.of(path) for path in run.settings["clouds"]]
    if output.exists() and any(_is_among(output, source) for source in sources):
        raise InputError(f"{output} is the fit's input, and would be lost. Choose another name.")


def _is_among(output: Location, source: Location) -> bool:
    def real(file: Location) -> object:
        return Path(file.path).resolve() if file.is_local else file

    try:
        return real(output) in [real(file.location) for file in list_files([source], None)]
    except InputError:
        return False


def _write_points(store: Store, run: Run, output: Location) -> tuple[int, str | None]:
    points = Points(store, run)
    if output.suffix != ".csv" and len(points.axes) not in (2, 3):
        raise InputError(
            f"{output.suffix} holds up to three coordinates, and this fit has "
            f"{len(points.axes)}. Export to .csv."
        )
    with output.drafting() as path:
        POINT_FORMATS[output.suffix](path, points)
    return points.statistics.count, points.crs


def _write_mesh(store: Store, run: Run, output: Location) -> tuple[int, str | None]:
    from orbitlib.manifold import load_manifold

    store.parts("models", run)
    fits = run_rows(store, "fits", run).to_table(["model_path", "crs"]).to_pylist()
    models = [load_manifold(store.root / fit["model_path"]) for fit in fits if fit["model_path"]]
    for model in models:
        if (model.dim_, model.n_features_in_) != (2, 3):
            raise InputError(
                f'A mesh is of a surface in three dimensions, and job "{run.job}" fitted '
                f"{model.dim_} in {model.n_features_in_}. Fit x, y and z with --dim 2."
            )
    pieces = (piece for model in models for piece in model.mesh_pieces())
    with output.drafting() as path:
        return MESH_FORMATS[output.suffix](path, pieces, fits[0]["crs"]), fits[0]["crs"]
