"""Choose the run and the format, and write the file whole or not at all."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path

from orbitlib.elevation import crs, reprojection
from orbitlib.elevation.ground import Ground
from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.readers.clouds.sources import list_files
from orbitlib.store.fits import models_of
from orbitlib.store.layout import Run, Store
from orbitlib.store.summaries import run_rows
from orbitlib.writers import csv, las, meshes, ply, rasters
from orbitlib.writers.points import Points

POINT_FORMATS: dict[str, Callable[[Path, Points], None]] = {
    ".laz": partial(las.write, compressed=True),
    ".las": las.write,
    ".ply": ply.write,
    ".csv": csv.write,
}
MESH_FORMATS = {".ply": meshes.write_ply, ".obj": meshes.write_obj, ".stl": meshes.write_stl}


def export_fit(
    store: Store,
    name: str | None,
    output: Location,
    mesh: bool = False,
    resolution: float | None = None,
) -> str:
    """Write a job's or a run's points, mesh or elevation model in the input's reference system,
    and say how much. Beside a format that has no place for that system goes a .prj file."""
    run = _run(store, name)
    if not mesh and (output.suffix in rasters.SUFFIXES or resolution is not None):
        return str(rasters.write_elevations(output, ground_of(store, run), resolution))
    mesh = mesh or output.suffix in MESH_FORMATS.keys() - POINT_FORMATS.keys()
    _check_output(output, run, MESH_FORMATS if mesh else POINT_FORMATS)
    count, system = (_write_mesh if mesh else _write_points)(store, run, output)
    if (wkt := crs.wkt_of(system)) and output.suffix not in (".las", ".laz"):
        sidecar = output.at(f"{posixpath.splitext(output.path)[0]}.prj")
        if not sidecar.exists() or crs.differ(
            system, crs.normalised(sidecar.read().decode("utf-8-sig", "replace"))
        ):
            sidecar.write(wkt.encode())
    return f"{count:,} {'triangles' if mesh else 'points'}"


def ground_of(store: Store, run: Run) -> Ground:
    from orbitlib.manifold import load_manifold

    if run.kind != "fit":
        raise InputError(f'Job "{run.job}" is a {run.kind} job, and only a fit has a surface.')
    fits = list(map(load_manifold, models_of(store, run)))
    return Ground.of(fits, f'Run {run.run_id} of job "{run.job}"')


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

    fit = run_rows(store, "fits", run).head(1).to_pylist()[0]
    system, models = fit["input_crs"] or fit["crs"], list(map(load_manifold, models_of(store, run)))
    for model in models:
        if not model.manifold_.has_sides:
            raise InputError(
                f'A mesh is of a surface in three dimensions, and job "{run.job}" fitted '
                f"{model.dim_} in {model.n_features_in_}. Fit x, y and z."
            )

    def pieces() -> meshes.Pieces:
        count = 0
        for model in models:
            # STL repeats its vertices, so there each piece stands alone.
            first, own = (
                (0, model.mesh_pieces())
                if output.suffix == ".stl"
                else (count, model.joined_mesh())
            )
            for vertices, triangles in own:
                count += len(vertices)
                yield reprojection.convert(vertices, fit["crs"], system), first + triangles

    with output.drafting() as path:
        return MESH_FORMATS[output.suffix](path, pieces(), system), system
