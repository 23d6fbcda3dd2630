"""From two scans to an elevation model, a change map and volumes, through the command."""

import json
import re
from types import SimpleNamespace

import laspy
import numpy as np
import pandas as pd
import pyproj
import pytest
import rasterio
import trimesh

from tests.flows.conftest import Night
from tests.manifold.cases import CORNER, hills, terrain
from tests.scans import write_las

US_FOOT = 1200 / 3937
SYSTEM = "EPSG:26910+6360"
"""Eastings in metres, and heights in US feet."""
CONE = np.pi * 20**2 * 8 / 3


def cone(x, y):
    return 8 * np.maximum(1 - np.hypot(x - 40, y - 60) / 20, 0)


def write_scan(file, seed, shape=lambda x, y: 0, east=0):
    points = terrain(6000, seed, noise=0.02)
    x, y, z = (points - CORNER).T
    points[:, 0] += east
    points[:, 2] = (z - hills(x, y) + hills(x + east, y) + shape(x + east, y)) / US_FOOT
    return write_las(file, points, SYSTEM)


def cells(file):
    """The bands that GDAL reads, and the place of each cell's centre."""
    with rasterio.open(file) as raster:
        assert (raster.profile["tiled"], raster.profile["compress"]) == (True, "deflate")
        assert raster.nodata == np.finfo(np.float32).min
        bands = raster.read(masked=True).filled(np.nan).reshape(raster.count, -1)
        places = raster.xy(*np.indices(raster.shape).reshape(2, -1))
        return bands, *(np.transpose(places) - CORNER[:2]).T, pyproj.CRS(raster.crs)


@pytest.fixture(scope="module")
def site(cluster, tmp_path_factory):
    """Three nights' scans: the second of the same ground, and the third with a pile on it."""
    folder, nights = tmp_path_factory.mktemp("site"), {}
    for name, scan in {"first": (0,), "same": (1,), "piled": (2, cone, 15)}.items():
        file = write_scan(folder / "a.laz", *scan)
        flags = ["--job", "site", "--report", folder / f"{name}.html"]
        nights[name] = Night.of(folder / "out", "fit", file, *flags)
    return SimpleNamespace(**nights, folder=folder)


def test_a_scan_is_fitted_to_its_noise(site):
    ((status, unit, rmse, covered),) = site.first.query(
        "SELECT status, unit, vertical_rmse, covered FROM fits"
    )
    assert (status, unit, rmse) == ("fitted", "m", pytest.approx(0.02, rel=0.2))
    assert covered > 0.99


def test_an_elevation_model_has_the_grounds_heights(site, bare_orbit, tmp_path):
    bare_orbit("export", site.first.store, "--output", tmp_path / "dem.tif", "--resolution", 0.5)
    (heights,), x, y, system = cells(tmp_path / "dem.tif")
    margin = np.minimum(np.minimum(x, 100 - x), np.minimum(y, 100 - y))
    assert system == pyproj.CRS(SYSTEM)
    assert heights[margin > 3] * US_FOOT == pytest.approx(hills(x, y)[margin > 3], abs=0.05)
    assert np.isnan(heights[margin < -3]).all()
    assert np.isnan(heights).any()


def test_a_mesh_lies_on_the_ground(site, bare_orbit, tmp_path):
    bare_orbit("export", site.first.store, "--output", tmp_path / "ground.stl")
    x, y, z = (trimesh.load(tmp_path / "ground.stl").vertices - CORNER).T
    assert np.abs(z * US_FOOT - hills(x, y)).mean() < 0.02


@pytest.mark.parametrize(
    ("resolution", "words"), [(1e-4, "the most is"), (0, "above 0"), (1e6, "Lower --resolution")]
)
def test_an_unusable_resolution_is_refused(site, bare_orbit, tmp_path, resolution, words):
    flags = ["--output", tmp_path / "no.tif", "--resolution", resolution]
    assert words in bare_orbit.refuses("export", site.first.store, *flags)
    assert not list(tmp_path.iterdir())


def test_a_second_scan_of_the_same_ground_shows_no_movement(site):
    assert "Nothing moved" in site.same.out
    assert "Nothing moved" in (site.folder / "same.html").read_text("utf-8")


def test_a_pile_is_found_in_its_place(site):
    assert "1 region changed" in site.piled.out
    (place,) = site.piled.query("SELECT x, y FROM regions")
    assert place - CORNER[:2] == pytest.approx([40, 60], abs=0.3)


def test_a_piles_volume_is_measured(site, bare_orbit):
    compare = ["compare", site.piled.store, "site@previous", "site"]
    (volumes,) = json.loads(bare_orbit(*compare, "--show", "volumes", "--format", "json").out)
    assert list(volumes) == ["fill", "cut", "net", "net_uncertainty", "area", "unit", "unseen_area"]
    assert (volumes["fill"], volumes["net"]) == pytest.approx((CONE, CONE), rel=0.02)
    assert (volumes["cut"], volumes["area"]) == (0, pytest.approx(8500, rel=0.05))
    assert site.piled.query("SELECT net FROM volumes") == [(pytest.approx(volumes["net"]),)]


def test_a_change_map_shows_the_pile_and_what_noise_can_explain(site, bare_orbit, tmp_path):
    compare = ["compare", site.piled.store, "site@previous", "site"]
    bare_orbit(*compare, "--output", tmp_path / "change.tif", "--resolution", 1)
    (change, level), x, y, system = cells(tmp_path / "change.tif")
    assert (system, np.nansum(change)) == (pyproj.CRS(26910), pytest.approx(CONE, rel=0.02))
    assert np.nanmean(np.abs(change - cone(x, y))) < 0.03
    assert np.isnan(change[(x < 13) | (x > 102)]).all()
    is_still = (cone(x, y) == 0) & np.isfinite(change)
    assert 0.005 < np.mean(np.abs(change[is_still]) > level[is_still]) < 0.1
    assert np.nanmedian(level[(y < 1) | (y > 99)]) > np.nanmedian(level[is_still])


def test_a_saved_surface_gives_a_later_scans_heights(site, orbit, tmp_path):
    ((first,),) = site.first.query("SELECT model_path FROM fits")
    scan, out = site.folder / "a.laz", tmp_path / "out"
    ending = orbit(
        "fit", scan, "--out", out, "--job", "new", "--manifold", site.first.store / first
    )
    assert "uncovered" in ending.out
    orbit("export", out, "--job", "new", "--output", tmp_path / "dz.laz")
    exported = laspy.read(tmp_path / "dz.laz")
    assert np.array_equal(exported.xyz, laspy.read(scan).xyz)
    x, y, _ = (exported.xyz - CORNER).T
    is_covered = np.array(exported.covered, bool)
    assert (is_covered[x < 97].mean() > 0.99, is_covered[x > 103].any()) == (True, False)
    assert np.abs(exported.dz - cone(x, y))[is_covered].mean() < 0.03
    assert np.isnan([exported.dz[~is_covered], exported.signed_error[~is_covered]]).all()


def test_a_hole_and_an_offset_are_told_and_so_is_a_stray_file(orbit, tmp_path):
    (tiles := tmp_path / "tiles").mkdir()
    command = ["fit", tiles, "--out", tmp_path / "out", "--job", "site"]
    write_scan(tiles / "a.laz", 0)
    orbit(*command)
    points = terrain(6000, 1, noise=0.02)
    x, y, z = (points - CORNER).T
    points[:, 2], away = (z + cone(x, y) + 0.05) / US_FOOT, np.hypot(x - 40, y - 60)
    write_las(tiles / "a.laz", points[away > 9], SYSTEM)
    words = " ".join(orbit(*command).out.split())
    assert "misregistered" in words
    assert "was bridged" in words
    ((volume, doubt, unseen),) = orbit.query(
        tmp_path / "out", "SELECT volume, volume_uncertainty, unseen_area FROM regions"
    )
    assert abs(volume - CONE) < doubt < CONE / 4
    assert unseen == pytest.approx(np.pi * 9**2, rel=0.25)

    write_scan(tiles / "a.laz", 0)
    write_las(tiles / "b.laz", points[away < 25], SYSTEM)
    words = " ".join(orbit(*command).out.split())
    assert "The files disagree" in words
    assert re.search(r"b\.laz lies about \S+ m above \S*a\.laz, between \(5000[12]", words)


def test_a_cloud_in_degrees_with_trees(orbit, tmp_path):
    points, out = terrain(3000, noise=0.02), tmp_path / "out"
    x, y = pyproj.Transformer.from_crs(32610, 4326, always_xy=True).transform(*points.T[:2])
    is_tree = np.arange(3000) % 3 == 0
    z = points[:, 2] + is_tree * np.random.default_rng(1).uniform(2, 15, 3000)
    cloud = pd.DataFrame({"x": x, "y": y, "z": z, "classification": 2 + 3 * is_tree})
    cloud.to_parquet(tmp_path / "a.parquet")
    command = ["fit", tmp_path / "a.parquet", "--out", out, "--job", "wood"]
    assert "--crs EPSG:4326" in orbit.refuses(*command)
    command += ["--crs", "EPSG:4326"]
    assert 'add --where "classification = 2"' in orbit(*command).err
    assert orbit.query(out, "SELECT status FROM fits") == [("no_surface",)]

    orbit(*command, "--where", "classification = 2")
    fits = orbit.query(out, "SELECT status, crs, unit, vertical_rmse < 0.04 FROM fits")
    assert fits == [("fitted", "EPSG:32610", "m", True)]
    orbit("export", out, "--output", tmp_path / "a.csv")
    exported = pd.read_csv(tmp_path / "a.csv")[list("xyz")].to_numpy()
    assert exported == pytest.approx(cloud[~is_tree][list("xyz")].to_numpy(), abs=1e-9)
    orbit("export", out, "--output", tmp_path / "dem.tif", "--resolution", 2)
    with rasterio.open(tmp_path / "dem.tif") as raster:
        found = np.ravel(list(raster.sample(exported[:, :2])))
        assert (raster.crs.to_epsg(), np.median(np.abs(found - exported[:, 2])) < 0.2) == (
            4326,
            True,
        )
