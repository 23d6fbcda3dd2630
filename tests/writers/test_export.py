"""Exports of runs that are written here without Ray, and read back by other libraries."""

import laspy
import numpy as np
import pandas as pd
import pyarrow as pa
import pyproj
import pytest
import trimesh

from orbitlib import InputError
from orbitlib.files.columns import list_column
from orbitlib.files.locations import Location
from orbitlib.readers.clouds import plan_cloud, read_piece
from orbitlib.readers.clouds.plan import stamp_of
from orbitlib.store.layout import Store
from orbitlib.store.publishing import open_run
from orbitlib.store.schemas import table_of
from orbitlib.writers.export import export_fit
from tests.manifold.cases import terrain
from tests.scans import write_las

POINTS = terrain(60)


def fitted(folder, *clouds, points="full", where=None):
    """A store in which each point's error is a third of its row's number."""
    plan, store = plan_cloud(clouds, where=where), Store(Location.of(folder / "store"))
    with open_run(store, "scan", "fit") as draft:
        draft.write("fits", table_of("fits", [{"columns": plan.columns, "crs": plan.crs}]))
        for chunk in (chunk for piece in plan.pieces for chunk in read_piece(piece)):
            rows = {
                "row": chunk.rows,
                "error": chunk.rows / 3,
                "source": [chunk.source] * len(chunk.rows),
            }
            rows |= {"coordinates": list_column(chunk.points)} if points == "full" else {}
            draft.write("points", pa.table(rows | {"split": ["test"] * len(chunk.rows)}))
        settings = pd.Series({"clouds": list(map(str, clouds)), "points": points}).to_json()
        draft.publish(settings=settings, input_stamp=stamp_of(plan), rows=0, rejected=0)
    return store


def exported(store, file):
    export_fit(store, None, Location.of(file))
    return file


@pytest.mark.parametrize("points", ["full", "errors"])
def test_a_table_keeps_its_digits_its_attributes_and_its_text(tmp_path, points):
    given = pd.DataFrame(POINTS, columns=list("xyz"))
    given = given.assign(
        error=-1.5, intensity=np.arange(60) / 7, note="=1+1", red=9, green=0, blue=255
    )
    given.loc[5, "y"] = np.nan
    given.to_csv(tmp_path / "a.csv", index=False)
    store = fitted(tmp_path, tmp_path / "a.csv", points=points, where="z > -1")
    kept = given.dropna().query("z > -1")
    place = kept[list("xyz")].to_numpy()

    table = pd.read_csv(exported(store, tmp_path / "b.csv"), float_precision="round_trip")
    assert np.array_equal(table[list("xyz")], place)
    assert (list(table.error), set(table.input_error)) == (list(kept.index / 3), {-1.5})
    assert (set(table.note), set(table.split)) == ({"'=1+1"}, {"test"})

    ply = trimesh.load(exported(store, tmp_path / "b.ply"))
    assert np.array_equal(ply.vertices, place)
    assert np.array_equal(ply.metadata["_ply_raw"]["vertex"]["data"]["intensity"], kept.intensity)
    assert ply.colors[0].tolist() == [9, 0, 255, 255]

    las = laspy.read(exported(store, tmp_path / "b.laz"))
    assert las.xyz == pytest.approx(place, abs=1e-7, rel=0)
    assert (list(las.error), list(las.intensity_1)) == (list(kept.index / 3), list(kept.intensity))
    assert (set(las.split), set(las.blue)) == ({2}, {65535})


@pytest.mark.parametrize("formats", [(3, 3), (1, 7)])
def test_tiles_on_different_grids_keep_their_coordinates_and_their_system(tmp_path, formats):
    files = [
        write_las(
            tmp_path / "0.las", POINTS, "EPSG:32610", formats[0], 0.01, gps_time=np.arange(60) / 3
        ),
        write_las(
            tmp_path / "1.laz",
            POINTS + 900,
            "EPSG:32610",
            formats[1],
            0.001,
            height=np.ones(60, "f4"),
        ),
    ]
    las = laspy.read(exported(fitted(tmp_path, *files), tmp_path / "b.las"))
    assert las.xyz == pytest.approx(np.vstack([laspy.read(f).xyz for f in files]), abs=1e-8, rel=0)
    assert np.array_equal(las.gps_time[:60], np.arange(60) / 3)
    assert np.array_equal(las.height, [np.nan] * 60 + [1] * 60, equal_nan=True)
    assert las.header.parse_crs() == pyproj.CRS(32610)


def test_a_csv_gets_its_system_beside_it_and_may_go_to_a_bucket(tmp_path, bucket):
    store = fitted(tmp_path, write_las(tmp_path / "a.las", POINTS, "EPSG:32610"))
    exported(store, f"{bucket}/b.csv")
    assert pyproj.CRS(Location.of(f"{bucket}/b.prj").read().decode()) == pyproj.CRS(32610)
    assert Location.of(f"{bucket}/b.csv").read().count(b"\n") == 61


def test_an_input_that_has_changed_or_gone(tmp_path, caplog):
    cloud = write_las(tmp_path / "a.las", POINTS)
    full, bare = (fitted(tmp_path / p, cloud, points=p) for p in ("full", "errors"))
    place = laspy.read(cloud).xyz
    with pytest.raises(InputError, match="is the fit's input"):
        exported(full, cloud)
    write_las(cloud, POINTS[::-1])
    for store in (full, bare):
        with pytest.raises(InputError, match="has changed"):
            exported(store, tmp_path / "b.ply")
    assert not list(tmp_path.glob("*b*"))
    cloud.unlink()
    assert np.array_equal(trimesh.load(exported(full, tmp_path / "b.ply")).vertices, place)
    assert "attributes are left out" in caplog.text
    with pytest.raises(InputError, match="needs its input"):
        exported(bare, tmp_path / "b.ply")


def test_noise_that_an_older_release_fitted_is_still_exported(tmp_path):
    store = fitted(tmp_path, write_las(tmp_path / "a.las", POINTS))
    write_las(tmp_path / "a.las", POINTS, classification=[7] * 60)
    assert list(laspy.read(exported(store, tmp_path / "b.las")).classification) == [7] * 60


def test_many_dimensions_go_to_csv_only(tmp_path):
    np.savez(tmp_path / "a.npz", features=np.eye(5), other=np.arange(3))
    store = fitted(tmp_path, tmp_path / "a.npz")
    with pytest.raises(InputError, match=r"Export to \.csv"):
        exported(store, tmp_path / "b.laz")
    assert list(pd.read_csv(exported(store, tmp_path / "b.csv")).features_4) == [0, 0, 0, 0, 1]
