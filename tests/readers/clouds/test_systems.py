"""Units and reference systems, against PROJ and the definitions of the feet."""

import struct

import laspy
import numpy as np
import pandas as pd
import pyproj
import pytest

from orbitlib import InputError, read_cloud
from orbitlib.readers.clouds.table import NO_DATA, NOISE
from tests.scans import write_las

POINTS = np.random.default_rng(0).integers(0, 4000, (40, 3)) / 8 + [500_000, 4_800_000, 300]
US_FOOT = 1200 / 3937


def with_keys(path, keys, points=POINTS):
    """LAS 1.2, whose system is in GeoTIFF keys."""
    las = laspy.read(write_las(path, points, point_format=1))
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


def as_table(path, points, headings, system=None):
    """`headings` gives each column's name, and which of the points' axes it holds."""
    pd.DataFrame({name: points[:, axis] for name, axis in headings.items()}).to_csv(
        path, index=False
    )
    if system:
        path.with_suffix(".prj").write_text(pyproj.CRS(system).to_wkt("WKT1_ESRI"))
    return path


@pytest.mark.parametrize(
    ("system", "headings"),
    [
        (32610, {"Northing": 1, "Easting": 0, "Elevation": 2}),
        (32610, {"Elev.": 2, "NORTH (m)": 1, "EAST (m)": 0}),
        (32610, {"N": 1, "E": 0, "H": 2}),
        (32610, {"POINT_Y": 1, "POINT_X": 0, "POINT_Z": 2}),
        (32610, {"Y": 1, "X": 0, "Height": 2}),
        (32610, {"Hochwert": 1, "Rechtswert": 0, "Wert": 2}),
        (32610, {"lat": 2, "lon": 2, "northing_m": 1, "easting_m": 0, "z": 2, "Easting RMS": 2}),
        (32610, {"a": 0, "b": 1, "c": 2}),
        (4326, {"Latitude": 1, "Longitude": 0, "Altitude": 2}),
        (4326, {"gps_lat": 1, "gps_lng": 0, "gps_alt": 2, "speed": 2}),
        (4326, {"decimalLatitude": 1, "decimalLongitude": 0, "Ellipsoidal height": 2}),
    ],
)
def test_headings_say_which_axis_is_which_and_a_prj_file_is_read(tmp_path, system, headings):
    file = as_table(tmp_path / "a.csv", moved(32610, system), headings, system)
    cloud = read_cloud(file, linear=True)
    assert cloud.points == pytest.approx(POINTS, abs=1e-6, rel=0)
    assert pyproj.CRS(cloud.crs).to_epsg() == 32610


def test_features_beside_a_place_stay_features_and_named_columns_keep_their_order(tmp_path):
    headings = {"lat": 1, "lon": 0, "height": 2} | dict.fromkeys("abcd", 2)
    file = as_table(tmp_path / "a.csv", moved(32610, 4326), headings)
    assert read_cloud(file).columns == tuple(headings)
    cloud = read_cloud(file, "lat,lon,a", crs="EPSG:4326", linear=True)
    assert cloud.points == pytest.approx(POINTS[:, [1, 0, 2]], abs=1e-6, rel=0)


def test_coordinates_that_cannot_be_the_systems_are_refused(tmp_path):
    np.savetxt(file := tmp_path / "a.xyz", POINTS[:, [1, 0, 2]])
    with pytest.raises(InputError, match="northing or latitude seems to come first"):
        read_cloud(file, crs="EPSG:32610", linear=True)
    assert read_cloud(file, "1,0,2", crs="EPSG:32610", linear=True).points == pytest.approx(POINTS)
    file = as_table(tmp_path / "a.csv", POINTS, {"X": 1, "Y": 0, "Z": 2})
    assert read_cloud(file, "Y,X,Z", crs="EPSG:32610", linear=True).points == pytest.approx(POINTS)
    file = as_table(tmp_path / "a.csv", moved(32610, 4326), {"lat": 1, "lon": 0, "alt": 2})
    with pytest.raises(InputError, match="is in degrees, and WGS 84 / UTM zone 10N"):
        read_cloud(file, crs="EPSG:32610", linear=True)


@pytest.mark.parametrize(
    ("heading", "written"),
    [
        ("Depth", 1),
        ("depth_ft", 1 / 0.3048),
        ("Depth (m)", -1),
        ("Elevation (US ft)", -1 / US_FOOT),
    ],
)
def test_a_heading_gives_the_direction_and_the_unit_of_heights(tmp_path, heading, written):
    headings = {"Easting": 0, "Northing": 1, heading: 2}
    file = as_table(tmp_path / "a.csv", POINTS * [1, 1, written], headings)
    cloud = read_cloud(file, crs="EPSG:32610", linear=True)
    assert cloud.points == pytest.approx(POINTS * [1, 1, -1], abs=1e-9, rel=0)


def test_depths_become_heights_and_join_heights_on_their_datum(tmp_path):
    file = write_las(tmp_path / "a.las", POINTS * [1, 1, -1], "EPSG:32610+5715")
    cloud = read_cloud(file, linear=True)
    assert np.array_equal(cloud.points, POINTS)
    assert pyproj.CRS(cloud.crs) == pyproj.CRS("EPSG:32610+5714")
    write_las(tmp_path / "b.las", POINTS, "EPSG:32610+5714")
    with pytest.raises(InputError, match="MSL depth"):
        read_cloud(tmp_path)
    both = read_cloud(tmp_path, crs="EPSG:32610", linear=True)
    assert np.array_equal(both.points, np.vstack([POINTS, POINTS]))


def test_earth_centred_points_come_onto_a_map_with_ellipsoidal_heights(tmp_path):
    on_map = pyproj.CRS(32610).to_3d()
    centred = np.transpose(pyproj.Transformer.from_crs(on_map, 4978).transform(*POINTS.T))
    keyed = with_keys(tmp_path / "keys.las", {1024: 3, 2048: 4326}, centred)
    for file in (keyed, write_las(tmp_path / "a.las", centred, 4978)):
        for given in (None, "EPSG:32610"):
            cloud = read_cloud(file, crs=given, linear=True)
            assert cloud.points == pytest.approx(POINTS, abs=2e-3, rel=0)
            assert pyproj.CRS(cloud.crs) == on_map


@pytest.mark.parametrize("keys", [{4096: 4979}, {4096: 5030}, {4096: 32767, 4098: 1027}])
def test_the_datum_of_heights_in_geotiff_keys_is_checked(tmp_path, keys):
    with_keys(tmp_path / "a.las", {1024: 1, 3072: 32610, 4099: 9001, **keys})
    write_las(tmp_path / "b.las", POINTS, "EPSG:32610+5703")
    with pytest.raises(InputError, match="heights have different datums"):
        read_cloud(tmp_path, crs="EPSG:32610")


@pytest.mark.parametrize(
    ("source", "place", "target", "words"),
    [
        (26710, [500_000, 4_800_000], 26910, r"only to \d+ m.* us_noaa_\w+\.tif"),
        (27700, [400_000, 300_000], 25830, r"only to \d m.* uk_os_OSTN15_NTv2_OSGBtoETRS\.tif"),
        (27572, [600_000, 2_200_000], 2154, r"only to \d m.* fr_ign_\w+\.tif"),
        (26910, [500_000, 4_800_000], 32610, r"only to \d m, where these points need 1 m"),
    ],
)
def test_a_coarse_shift_of_datum_is_refused_with_the_grid_that_it_needs(
    tmp_path, source, place, target, words
):
    file = write_las(tmp_path / "a.las", POINTS - POINTS[0] + np.append(place, 0), source)
    with pytest.raises(InputError, match=words):
        read_cloud(file, crs=f"EPSG:{target}")


def test_a_shift_of_datum_is_held_against_the_spacing_of_the_points(tmp_path):
    """PROJ rates ETRS89 to WGS 84 at 1 m, and GDA94 to GDA2020 at 1 cm."""
    sparse = write_las(tmp_path / "a.las", POINTS, 25832)
    assert read_cloud(sparse, crs="EPSG:32632").points == pytest.approx(POINTS, abs=1e-3, rel=0)
    dense = POINTS[0] + (POINTS - POINTS[0]) / 200 + [0, 1_500_000, 0]
    with pytest.raises(InputError, match=r"only to 1 m, where these points need 0\.\d+ m"):
        read_cloud(write_las(tmp_path / "a.las", dense, 25832), crs="EPSG:32632")
    found = read_cloud(write_las(tmp_path / "a.las", dense, 28355), crs="EPSG:7855").points
    assert np.linalg.norm(found - dense, axis=1) == pytest.approx(1.5, abs=0.1)


@pytest.mark.parametrize("marker", [-9999, -999.9, 99999, -32768, -3.4028235e38, 1.70141e38])
@pytest.mark.parametrize("kind", ["f4", "f8"])
def test_no_data_values_are_rejects(tmp_path, accounts, marker, kind):
    points = POINTS.astype(kind)
    points[::3, 2] = marker
    np.save(tmp_path / "a.npy", points)
    assert accounts(tmp_path / "a.npy")[1] == dict.fromkeys(range(0, 40, 3), NO_DATA)


def test_a_sea_floor_at_999_metres_is_no_gap(tmp_path):
    np.save(tmp_path / "a.npy", np.column_stack([POINTS[:, :2], np.arange(-1020, -980)]))
    assert read_cloud(tmp_path / "a.npy").rejected == 0


@pytest.mark.parametrize("point_format", [1, 6])
def test_noise_classes_are_rejects(tmp_path, accounts, point_format):
    classes = np.arange(40) % 20
    file = write_las(tmp_path / "a.laz", POINTS, None, point_format, classification=classes)
    assert accounts(file)[1] == dict.fromkeys([7, 18, 27, 38], NOISE)
