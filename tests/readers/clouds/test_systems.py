"""Units and reference systems, against PROJ and the definitions of the feet."""

import struct

import laspy
import numpy as np
import pyproj
import pytest

from orbitlib import InputError, read_cloud
from tests.scans import write_las

POINTS = np.random.default_rng(0).integers(0, 4000, (40, 3)) / 8 + [500_000, 4_800_000, 300]
US_FOOT = 1200 / 3937


def with_keys(path, keys):
    """LAS 1.2, whose system is in GeoTIFF keys."""
    las = laspy.read(write_las(path, POINTS, point_format=1))
    numbers = [1, 1, 0, len(keys), *(n for key in keys for n in (key, 0, 1, keys[key]))]
    las.vlrs.append(
        laspy.VLR("LASF_Projection", 34735, "", struct.pack(f"<{len(numbers)}H", *numbers))
    )
    las.write(path)
    return path


def moved(source, target):
    transformer = pyproj.Transformer.from_crs(source, target, always_xy=True)
    return np.column_stack([*transformer.transform(*POINTS.T[:2]), POINTS[:, 2]])


@pytest.mark.parametrize("datum", [{4096: 5703}, {}])
def test_heights_in_feet_over_metres_are_stated_and_converted(tmp_path, datum):
    file = with_keys(tmp_path / "a.las", {1024: 1, 3072: 26910, 3076: 9001, **datum, 4099: 9003})
    stated, linear = read_cloud(file), read_cloud(file, linear=True)
    assert np.array_equal(stated.points, POINTS)
    assert linear.points == pytest.approx(POINTS * [1, 1, US_FOOT], abs=1e-6, rel=0)
    units = [
        [a.unit_conversion_factor for a in pyproj.CRS(c.crs).axis_info] for c in (stated, linear)
    ]
    assert (units[0], set(units[1])) == (pytest.approx([1, 1, US_FOOT]), {1})


def test_tiles_in_feet_and_in_metres_merge_only_in_a_chosen_system(tmp_path):
    for name, unit in (("a", 9001), ("b", 9002)):
        with_keys(tmp_path / f"{name}.las", {1024: 1, 3072: 26910, 3076: unit})
    with pytest.raises(InputError, match="--crs"):
        read_cloud(tmp_path)
    found = read_cloud(tmp_path, crs="EPSG:26910").points
    assert found == pytest.approx(np.vstack([POINTS, 0.3048 * POINTS]), abs=1e-3, rel=0)


@pytest.mark.parametrize("system", [4326, 3857])
def test_degrees_and_web_mercator_go_to_their_utm_zone(tmp_path, system):
    np.save(tmp_path / "a.npy", moved(32610, system))
    cloud = read_cloud(tmp_path / "a.npy", crs=f"EPSG:{system}", linear=True)
    assert (cloud.crs, cloud.points) == ("EPSG:32610", pytest.approx(POINTS, abs=1e-3, rel=0))


def test_a_tile_without_a_system_joins_only_its_neighbours(tmp_path):
    write_las(tmp_path / "a.las", POINTS)
    write_las(tmp_path / "b.las", POINTS + 500, "EPSG:32610")
    assert read_cloud(tmp_path).crs == "EPSG:32610"
    write_las(tmp_path / "b.las", moved(32610, 4326), "EPSG:4326", scale=1e-6)
    with pytest.raises(InputError, match=r"a\.las states no reference system"):
        read_cloud(tmp_path)


@pytest.mark.parametrize(
    ("system", "words"),
    [
        ("nonsense", "is no reference system"),
        ("EPSG:5703", "is no reference system"),
        ("EPSG:26910+5702", "different datums"),
    ],
)
def test_a_system_that_cannot_serve_is_refused(tmp_path, system, words):
    with pytest.raises(InputError, match=words):
        read_cloud(write_las(tmp_path / "a.las", POINTS, "EPSG:26910+5703"), crs=system)
