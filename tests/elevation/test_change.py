"""Volumes between two scans, against shapes whose volumes are known."""

import numpy as np
import pytest

from orbitlib import InputError, OrbitAtlas, OrbitManifold, compare_surfaces, read_cloud
from tests.manifold.cases import CORNER, hills


def scan(seed, count=6000, corner=(0, 0)):
    """Hills on a slope of 16°, 100 m square."""
    generator = np.random.default_rng(seed)
    x, y = (generator.uniform(0, 100, (count, 2)) + corner).T
    return (
        np.column_stack([x, y, hills(x, y) + 0.287 * x + generator.normal(0, 0.03, count)]) + CORNER
    )


def reach(points, x, y):
    return np.hypot(*(points - CORNER - [x, y, 0])[:, :2].T)


def fitted(points, system=None):
    atlas = OrbitAtlas().fit(points)
    atlas.crs_ = atlas.input_crs_ = system
    return atlas


@pytest.fixture(scope="module")
def before():
    return fitted(scan(0), "EPSG:26910")


def test_a_cone_and_a_pit_are_placed_and_measured_within_the_shared_area(before):
    points = scan(1, corner=(8, 5))
    points[:, 2] += 8 * np.maximum(1 - reach(points, 30, 30) / 20, 0)
    points[:, 2] -= 4 * np.maximum(1 - (reach(points, 60, 70) / 15) ** 2, 0)
    found = compare_surfaces(before, fitted(points, "EPSG:26910"))
    cone, pit = np.pi * 20**2 * 8 / 3, np.pi * 15**2 * 4 / 2
    assert (found.fill, found.cut, found.net) == pytest.approx((cone, pit, cone - pit), rel=0.02)
    assert (found.area, found.unit, found.shift) == (pytest.approx(92 * 95, rel=0.04), "m", None)
    places = [(r.x - CORNER[0], r.y - CORNER[1], r.peak) for r in found.regions]
    assert np.array(places) == pytest.approx(np.array([(30, 30, 8), (60, 70, -4)]), abs=0.6)


def test_a_layer_as_thin_as_the_noise_is_found_and_is_no_misregistration(before):
    points = scan(3)
    points[:, 2] += 0.05 * (reach(points, 50, 50) < 35)
    found = compare_surfaces(before, fitted(points))
    assert found.fill == pytest.approx(np.pi * 35**2 * 0.05, rel=0.1)
    assert (len(found.regions), found.cut, found.shift) == (1, 0, None)


def test_where_nothing_moved_the_net_volume_scatters_as_its_uncertainty_says():
    fits = [fitted(scan(seed, 1500)) for seed in range(9)]
    found = list(map(compare_surfaces, fits, fits[1:]))
    assert 0.4 < np.sqrt(np.mean([(1.96 * f.net / f.net_uncertainty) ** 2 for f in found])) < 1.7
    assert [(f.regions, f.shift, f.fill, f.cut) for f in found] == [((), None, 0, 0)] * 8


@pytest.mark.parametrize("shift", [(0.3, -0.2, 0.05), (0, 0, -0.04)])
def test_ground_that_shifted_as_a_whole_is_misregistered(before, shift):
    found = compare_surfaces(before, fitted(scan(4) + shift))
    assert found.shift == pytest.approx(shift, abs=0.01)


def test_a_scan_in_feet_is_brought_into_the_first_system(before):
    import pyproj

    points = scan(5)
    points[:, 2] += 8 * np.maximum(1 - reach(points, 50, 50) / 20, 0)
    points[:, :2] = np.transpose(
        pyproj.Transformer.from_crs(26910, 2228, always_xy=True).transform(*points.T[:2])
    )
    points[:, 2] *= 3937 / 1200
    found = compare_surfaces(before, fitted(points, "EPSG:2228"))
    assert (found.net, found.unit) == (pytest.approx(np.pi * 20**2 * 8 / 3, rel=0.02), "m")


def test_scans_that_cannot_be_compared_are_refused(before):
    small = scan(6, 600)
    for other, words in [
        (fitted(small + np.array([500, 0, 0])), "no ground in common"),
        (fitted(small, "EPSG:26710"), "datums differ"),
        (OrbitManifold(fields="constant", max_steps=2).fit(small), "has no heights"),
    ]:
        with pytest.raises(InputError, match=words):
            compare_surfaces(before, other)


def test_two_real_epochs_agree_with_the_difference_of_their_tins(shared_data):
    from scipy.interpolate import LinearNDInterpolator

    files = sorted(shared_data.glob("surveys/autzen-bmx-*.las"))
    scans = [read_cloud(file, linear=True).points for file in files]
    scans = [points - scans[0][0] for points in scans]
    found, places = compare_surfaces(*map(fitted, scans)), np.mgrid[-60:60:0.5, -60:60:0.5].T
    old, new = (LinearNDInterpolator(p[:, :2], p[:, 2])(places) for p in scans)
    assert (found.net, found.shift) == (pytest.approx(np.nansum(new - old) / 4, rel=0.06), None)
