"""The systems of elevation models, held against the heights that GDAL converts them to."""

import copy

import numpy as np
import pyproj
import pytest
import rasterio
from rasterio.warp import transform

from orbitlib import OrbitAtlas
from orbitlib.elevation import crs
from orbitlib.elevation.crs import FOOT, US_FOOT
from orbitlib.elevation.ground import Ground
from orbitlib.files.locations import Location
from orbitlib.writers.rasters import write_elevations

CORNER, HEIGHT = np.array([500_000, 3_800_000]), 2000


def system_of(horizontal, vertical, up=None):
    vertical = pyproj.CRS(vertical) if isinstance(vertical, int) else vertical
    return crs.joined(pyproj.CRS(horizontal), vertical, None, up)


SYSTEMS = {
    "NAVD88 in US feet": (system_of(2903, 5703, US_FOOT), US_FOOT, "EPSG:4152+5703"),
    "feet alone": ("EPSG:2903", US_FOOT, system_of(4152, None, US_FOOT)),
    "feet over metres": (system_of(32613, 5773, FOOT), crs.METRE, "EPSG:4326+5773"),
    "feet on no datum": (system_of(32613, None, US_FOOT), crs.METRE, "EPSG:4326+5773"),
    "ellipsoidal": (system_of(32613, crs.ELLIPSOID), crs.METRE, "EPSG:4979"),
    "ellipsoidal in feet": (system_of(2903, crs.ELLIPSOID), crs.METRE, "EPSG:4957"),
    "degrees": ("EPSG:4979", crs.METRE, "EPSG:4979"),
    "depths": (system_of(32613, 5715), crs.METRE, "EPSG:4326+5714"),
    "depths below chart datum": (system_of(32613, 5861), crs.METRE, "EPSG:4326+5861"),
}


@pytest.fixture(scope="module")
def plateau():
    points = np.random.default_rng(0).uniform(0, [60, 60, 0.01], (500, 3))
    return OrbitAtlas().fit(points + np.append(CORNER, HEIGHT))


def exported(file, atlas, system):
    """The model of a plateau that was read in this system, and fitted in metres."""
    atlas, (horizontal, vertical) = copy.copy(atlas), crs.parts_of(crs.upright(system))
    zone = 3743 if "HARN" in horizontal.name else 32613
    atlas.crs_, atlas.input_crs_ = system_of(zone, vertical, crs.METRE), system
    write_elevations(Location.of(file), Ground.of([atlas], "It"), 10)
    return file


@pytest.mark.parametrize("name", SYSTEMS)
def test_gdal_converts_a_height_rightly(tmp_path, plateau, name):
    system, unit, target = SYSTEMS[name]
    file = exported(tmp_path / "dem.tif", plateau, system)
    with rasterio.Env(GTIFF_REPORT_COMPD_CS=True, PROJ_NETWORK=False), rasterio.open(file) as dem:
        (x, y), height = dem.xy(2, 2), dem.read(1)[2, 2]
        (converted,) = transform(dem.crs, target, [x], [y], [height])[2]
        declared = dem.crs.to_wkt(version="WKT2_2019")
        assert dem.units[0] in (unit.name, unit.symbol)
    assert height * unit.metres == pytest.approx(HEIGHT, abs=0.02)
    assert converted * crs.rise_of(target) == pytest.approx(HEIGHT, abs=0.02)
    assert not crs.datums_differ(declared, system)
    assert crs.datums_differ(declared, "EPSG:32613+3855") == (
        name not in ("feet alone", "feet on no datum")
    )


def test_depths_that_an_older_release_fitted_are_turned_into_heights(plateau):
    atlas = copy.copy(plateau)
    atlas.crs_ = atlas.input_crs_ = system_of(32613, 5715)
    assert Ground.of([atlas], "It").at(CORNER[None] + 30.0).z == pytest.approx(-HEIGHT, abs=0.02)
