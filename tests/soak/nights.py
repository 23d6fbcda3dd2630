"""The jobs of a night, on one of a few editions of their inputs, and how their rows compare."""

import io
import json
import math

import duckdb
import numpy as np
import pyarrow.parquet as pq

from orbitlib.files.locations import Location
from orbitlib.store.query import connect
from tests.pictures import picture, samples, write_tar

EDITIONS = 3
_IMAGES = {"lyapunov": "path", "lyapunov_classes": "label", "rejects": "source"}
_POINTS = {"points": "source, row", "fits": "fit_id", "point_classes": "label"}
TABLES = {
    "photos": _IMAGES,
    "shards": _IMAGES,
    "orbit": _POINTS,
    "atlas": _POINTS,
    "sweep": {"ensemble": "width, variance"},
}
"""Each job's tables, with the columns that identify a row."""

_OF_ONE_STORE = "'run_id', 'stamp', 'model_path'"


def inputs(edition, scratch):
    """From one edition to the next, files come, go, change, move to another class and stay."""
    files = {"photos/ant/broken.png": b"no picture", "photos/ant/changing.png": picture(edition)}
    files[f"photos/{'ant' if edition % 2 else 'bee'}/moving.png"] = picture(99)
    for n in range(4 * edition, 4 * edition + 28):
        files[f"photos/{'ant' if n % 2 else 'bee'}/{n}.png"] = picture(100 + n)
    for n in range(edition, edition + 8):
        tar = write_tar(scratch / "shard.tar", samples(3 * n + 3)[-3:])
        files[f"shards/shard-{n}.tar"] = tar.read_bytes()
    # These make a partition that never changes, so that its part is copied on the server.
    files |= {f"shards/ant/{n}.png": picture(200 + n) for n in range(2)}
    for n in range(edition, edition + 3):
        x, y = np.random.default_rng(n).uniform(-1, 1, (2, 150))
        np.save(content := io.BytesIO(), np.column_stack([x, y, x * x - y * y]))
        files[f"cloud/{n}.npy"] = content.getvalue()
    return files


def replace_inputs(root, before, after):
    for name in before.keys() - after.keys():
        (Location.of(root) / name).remove()
    for name, content in after.items():
        if before.get(name) != content:
            (Location.of(root) / name).write(content)


def write_jobs(file, edition, root, stores, model):
    """The seed follows the edition, or an atlas would rightly take over last night's charts."""
    root = Location.of(root)
    network = {"model": f"{model}:tiny", "at": "logits"}
    images = network | {"kind": "lyapunov", "image_size": 8, "batch_size": 1, "features": True}
    cloud = {"kind": "fit", "clouds": str(root / "cloud"), "dim": 2, "seed": edition}
    jobs = {
        "photos": images | {"images": str(root / "photos")},
        # Its losses spare no run, so that a job of images is pruned too.
        "shards": images | {"images": str(root / "shards"), "accept_loss": True},
        "orbit": cloud | {"starts": 2, "max_steps": 10},
        "atlas": cloud | {"charts": 2},
        "sweep": {"kind": "ensemble", "widths": [2, 3], "variances": [1, 2, 3], "seed": edition},
    }
    lines = ['device = "cpu"', "keep = 1", "grace = 30", "shard_timeout = 15"]
    lines += ['name = "soak"', 'schedule = "0 2 29 2 *"']
    for name, settings in jobs.items():
        settings = settings | {"out": str(stores[name])}
        lines += [f"[jobs.{name}]", *(f"{key} = {json.dumps(v)}" for key, v in settings.items())]
    file.write_text("\n".join(lines))
    return file


def read_job(store, job):
    """The rows of each table of the job's latest run, from one connection."""
    with connect(store, sql=" ".join(TABLES[job])) as connection:
        return {table: _rows(connection, job, table) for table in TABLES[job]}


def read_shown(store, job, table):
    """The job's rows in `latest/`, by listing files, as pandas does."""
    folder = Location.of(store) / "latest" / table
    if not folder.entries():
        return []
    rows = pq.read_table(folder.path, filesystem=folder.filesystem)
    return _rows(duckdb.connect().register(table, rows), job, table) if len(rows) else []


def _rows(connection, job, table):
    columns = f"COLUMNS(lambda name: name NOT IN ({_OF_ONE_STORE}))"
    sql = f"SELECT {columns} FROM {table} WHERE job = '{job}' ORDER BY {TABLES[job][table]}"
    return connection.sql(sql).to_arrow_table().to_pylist()


def difference(found, wanted, place=""):
    """The first one, or None. Sums may have been taken in another order, and nothing else."""
    if isinstance(found, list) and isinstance(wanted, list):
        if len(found) != len(wanted):
            return f"{place}: {len(found)} rows or values instead of {len(wanted)}"
        found, wanted = dict(enumerate(found)), dict(enumerate(wanted))
    if isinstance(found, dict) and isinstance(wanted, dict):
        each = (difference(found.get(key), wanted[key], f"{place}/{key}") for key in wanted)
        return next(filter(None, each), None)
    if isinstance(found, float) and isinstance(wanted, float):
        is_equal = math.isclose(found, wanted, rel_tol=1e-9) or repr(found) == repr(wanted)
    else:
        is_equal = found == wanted
    return None if is_equal else f"{place}: {found!r} instead of {wanted!r}"
