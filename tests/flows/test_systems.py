"""Surveys whose axes, heights or gaps need reading with care, through the command."""

import json

import laspy
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyproj
import pytest
import rasterio

from tests.scans import write_las

SITE = np.array([465_000, 5_249_000, 0])


def ground(x, y):
    return 100 + 2 * np.sin(x / 12) * np.cos(y / 15)


def scan(seed=0, count=1200):
    random = np.random.default_rng(seed)
    x, y = random.uniform(0, 60, (2, count))
    return np.column_stack([x, y, ground(x, y) + random.normal(0, 0.05, count)])


def model_at(orbit, store, x, y):
    """The elevation model's system, and its height at this place on the site."""
    orbit("export", store, "--output", file := store.parent / "dem.tif", "--resolution", 2)
    with rasterio.Env(GTIFF_REPORT_COMPD_CS=True), rasterio.open(file) as dem:
        ((height,),) = dem.sample([SITE[:2] + np.array([x, y])], masked=True)
        return pyproj.CRS(dem.crs.to_wkt(version="WKT2_2019")), height


def test_northing_first_with_gaps_and_an_upgrade_that_is_no_movement(orbit, tmp_path):
    file, out = tmp_path / "topo.csv", tmp_path / "out"
    command = ["fit", file, "--crs", "EPSG:32632", "--job", "site", "--out", out]

    def survey(seed):
        points = scan(seed)
        points[points[:, :2].sum(axis=1) < 30, 2] = -9999
        table = pd.DataFrame(points + SITE, columns=["Easting", "Northing", "Elevation"])
        table[["Northing", "Easting", "Elevation"]].to_csv(file, index=False)
        return (points[:, 2] == -9999).sum()

    gaps = survey(0)
    told = orbit(*command, "--columns", "Northing,Easting,Elevation").err
    assert f"{gaps} points go to rejects: a no-data value" in told
    assert model_at(orbit, out, 41, 21)[1] == pytest.approx(ground(41, 21), abs=0.1)
    assert model_at(orbit, out, 5, 5)[1] is np.ma.masked

    for part in out.glob("runs/**/*.parquet"):
        table = pq.read_table(part, partitioning=None)
        versions = pa.array([json.dumps({"orbitlib": "0.3.0"})])
        pq.write_table(table.drop("versions").append_column("versions", versions), part)
    survey(1)
    assert "read such files differently" in orbit(*command).err
    assert orbit.query(out, "FROM volumes") == []


def test_dredging_in_depths_is_a_cut(orbit, tmp_path):
    file, out = tmp_path / "harbour.las", tmp_path / "out"
    for night in (0, 1):
        points = scan(night, 1500) - [0, 0, 88]
        points[:, 2] += night * np.maximum(3 - 0.3 * np.hypot(*(points[:, :2] - 30).T), 0)
        write_las(file, points + SITE, "EPSG:32632+5715")
        orbit("fit", file, "--job", "harbour", "--out", out)
    ((fill, cut),) = orbit.query(out, "SELECT fill, cut FROM volumes")
    assert (fill, cut) == pytest.approx((0, 100 * np.pi), abs=15)
    system, height = model_at(orbit, out, 51, 51)
    assert system == pyproj.CRS("EPSG:32632+5714")
    assert height == pytest.approx(88 - ground(51, 51), abs=0.1)
    orbit("export", out, "--output", tmp_path / "b.las")
    exported = laspy.read(tmp_path / "b.las")
    assert exported.xyz == pytest.approx(laspy.read(file).xyz, abs=1e-6, rel=0)
    assert exported.header.parse_crs() == pyproj.CRS("EPSG:32632+5715")


def test_an_earth_centred_scan_with_a_cloud_classed_as_noise(orbit, tmp_path):
    haze = np.random.default_rng(3).normal([30, 30, 300], [3, 3, 1], (150, 3))
    points, on_map = np.vstack([scan(), haze]) + SITE, pyproj.CRS(32632).to_3d()
    centred = np.transpose(pyproj.Transformer.from_crs(on_map, 4978).transform(*points.T))
    file = write_las(tmp_path / "a.laz", centred, 4978, classification=[2] * 1200 + [18] * 150)
    told = orbit("fit", file, "--out", out := tmp_path / "out").err
    assert "150 points go to rejects: classed as noise" in told
    assert model_at(orbit, out, 31, 31) == (on_map, pytest.approx(ground(31, 31), abs=0.1))
    orbit("export", out, "--output", tmp_path / "b.laz")
    exported = laspy.read(tmp_path / "b.laz")
    assert exported.xyz == pytest.approx(points[:1200], abs=2e-3, rel=0)
    assert exported.header.parse_crs() == on_map


@pytest.mark.parametrize(
    ("headings", "scale", "words"),
    [(["Easting", "Northing", "Depth"], 1, "grows downwards"), (["lon", "lat", "h"], 0.1, "4326")],
)
def test_depths_and_degrees_need_a_system(bare_orbit, tmp_path, headings, scale, words):
    pd.DataFrame(scan() * scale, columns=headings).to_csv(file := tmp_path / "a.csv")
    assert words in bare_orbit.refuses("fit", file, "--out", tmp_path / "out", "--dry-run")
