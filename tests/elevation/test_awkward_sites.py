"""Holes, walls, offsets and stray files, on ground that is known."""

import numpy as np
import pytest
from scipy.interpolate import LinearNDInterpolator

from orbitlib import OrbitAtlas, compare_surfaces
from orbitlib.elevation.overlaps import disagreements


def ground(xy):
    return 100 + 2 * np.sin(xy[:, 0] / 12) * np.cos(xy[:, 1] / 15)


def scan(seed, count=4000):
    """60 m square, with 5 cm of noise."""
    random = np.random.default_rng(seed)
    xy = random.uniform(0, 60, (count, 2))
    return np.column_stack([xy, ground(xy) + random.normal(0, 0.05, count)])


def away(points, centre=(30, 30)):
    return np.hypot(*(points[:, :2] - centre).T)


def raised(points, rise):
    return points + np.outer(np.broadcast_to(rise, len(points)), [0, 0, 1])


def piled(points, centre=(30, 30), radius=10):
    return raised(points, 5 * np.maximum(1 - away(points, centre) / radius, 0))


PILE = np.pi * 10**2 * 5 / 3


def fitted(points):
    return OrbitAtlas().fit(points)


@pytest.fixture(scope="module")
def before():
    return fitted(scan(0))


@pytest.mark.parametrize("radius", [3.5, 6])
def test_a_pile_whose_top_was_dropped_is_bridged_better_than_by_a_tin(before, radius):
    points = piled(scan(1))
    found = compare_surfaces(before, fitted(points[away(points) > radius]))
    (pile,), cap = found.regions, PILE * (radius / 10) ** 3
    assert abs(pile.volume - PILE) < min(pile.volume_uncertainty, cap)
    assert pile.volume_uncertainty < PILE / 4
    assert pile.unseen_area == found.unseen_area == pytest.approx(np.pi * radius**2, rel=0.35)


@pytest.mark.parametrize(
    ("centre", "radius", "pile_radius"), [((30, 30), 5, 10), ((30, 30), 9, 7), ((30, 10), 11, 9)]
)
def test_a_pile_on_a_puddle_is_whole(centre, radius, pile_radius):
    """The second puddle holds all of the pile, and the third is open to the scan's edge."""
    first, second = scan(0), piled(scan(1), centre, pile_radius)
    puddled = fitted(first[away(first, centre) > radius])
    assert np.isnan(puddled.height([centre]))
    (pile,) = compare_surfaces(puddled, fitted(second)).regions
    volume = np.pi * pile_radius**2 * 5 / 3
    assert abs(pile.volume - volume) < min(pile.volume_uncertainty, 0.1 * volume)


def test_a_puddle_is_no_change_but_widens_the_uncertainty(before):
    points = scan(1)
    whole, holed = (compare_surfaces(before, fitted(p)) for p in (points, points[away(points) > 8]))
    assert (whole.unseen_area, holed.regions, holed.area) == (
        0,
        (),
        pytest.approx(whole.area, 0.01),
    )
    assert abs(holed.net) < holed.net_uncertainty > 2 * whole.net_uncertainty


def test_the_land_beside_a_scan_or_inside_a_ring_road_is_not_bridged(before):
    points = scan(1)
    bend, ring = points[:, :2].min(axis=1) < 25, np.abs(away(points) - 26) < 3
    for is_kept, area in ((bend, 60**2 - 35**2), (ring, 2 * np.pi * 26 * 6)):
        found = compare_surfaces(before, fitted(points[is_kept]))
        assert found.area == pytest.approx(area, rel=0.1)
        assert found.unseen_area < 0.02 * area


@pytest.mark.parametrize(("offset", "slope"), [(0.01, 0), (-0.1, 0), (0.03, 0.002)])
def test_an_offset_or_a_tilt_is_reported_apart_from_the_pile(before, offset, slope):
    points = piled(scan(1))
    found = compare_surfaces(before, fitted(raised(points, offset + slope * (points[:, 0] - 30))))
    (pile,) = found.regions
    assert abs(pile.volume - PILE) < pile.volume_uncertainty < 0.02 * PILE
    assert pile.area < 1.3 * np.pi * 10**2
    assert found.net == pytest.approx(PILE + offset * found.area, abs=found.net_uncertainty)
    assert found.shift == pytest.approx((0, 0, offset), abs=0.004)
    assert found.tilt == (pytest.approx((slope, 0), abs=2e-4) if slope else None)


def test_a_pile_on_ground_that_slid_keeps_its_volume(before):
    found = compare_surfaces(before, fitted(piled(scan(1)) + np.array([0.8, -0.5, 0.05])))
    assert [region.volume for region in found.regions] == [pytest.approx(PILE, rel=0.02)]
    assert found.shift == pytest.approx((0.8, -0.5, 0.05), abs=0.05)


def test_the_top_of_a_wide_fill_is_not_taken_for_stable_ground(before):
    points = scan(1)
    found = compare_surfaces(before, fitted(raised(points, 0.03 + (points[:, 0] < 42))))
    assert (found.fill, found.cut) == (pytest.approx(42 * 60, rel=0.02), 0)


@pytest.mark.parametrize("degrees", [80, 85, 88])
def test_a_wall_seen_from_the_air_is_terrain_and_stays_still(degrees):
    def wall(xy):
        return np.clip((xy[..., 0] - 20) * np.tan(np.radians(degrees)), 0, 10)

    random = np.random.default_rng(degrees)
    xy, places = random.uniform(0, 40, (2, 4000, 2)), random.uniform(1, 39, (20_000, 2))
    scans = np.dstack([xy, wall(xy)]) + random.normal(0, 0.02, (2, 4000, 3))
    first, second = map(fitted, scans)
    found = compare_surfaces(first, second)
    assert (first.is_terrain, second.is_terrain, found.regions, found.shift) == (1, 1, (), None)
    tin = LinearNDInterpolator(scans[0, :, :2], scans[0, :, 2])
    ours, theirs = (np.abs(z - wall(places)) for z in (first.height(places), tin(places)))
    assert np.nanmean(ours**2) < 1.2 * np.nanmean(theirs**2)


def test_a_wall_seen_from_the_side_is_no_terrain():
    along, y = np.random.default_rng(0).uniform(0, [[30], [20]], (2, 2000))
    z = np.clip(along - 10, 0, 10)
    assert not fitted(np.column_stack([along - 0.95 * z, y, z])).is_terrain


@pytest.mark.parametrize("every", [200, 40])
def test_ground_with_low_outliers_is_terrain(every):
    points = scan(0, 6000)
    points[::every, 2] -= np.random.default_rng(2).uniform(1, 20, 6000 // every)
    atlas = fitted(points)
    assert atlas.vertical_rmse_ is not None
    assert np.nanmean(np.abs(atlas.height(points[:, :2]) - ground(points))) < 0.03


def test_a_scan_has_no_heights_a_spacing_past_its_edge():
    points, places = scan(0), np.random.default_rng(1).uniform(-5, 65, (50_000, 3))
    atlas = fitted(points[(away(points) < 30) & (away(points, (30, 0)) > 15)])
    outside = np.maximum(away(places) - 30, 15 - away(places, (30, 0)))
    places[:, 2] = ground(places)
    for is_known in (np.isfinite(atlas.height(places[:, :2])), atlas.project(places).covered):
        assert not is_known[outside > 1].any()
        assert is_known[outside < -1].mean() > 0.999


def test_a_flat_ramp_is_fitted():
    statuses = []
    for seed in range(20):
        xy, noise = scan(seed, 800)[:, :2], np.random.default_rng(seed + 50).normal(0, 0.01, 800)
        statuses.append(fitted(np.column_stack([xy, xy @ [0.5, -0.25] + noise])).status_)
    assert statuses == ["fitted"] * 20


@pytest.mark.parametrize("count", [2000, 100_000])
def test_files_that_disagree_are_placed(count):
    again = piled(scan(1, count))
    (found,) = disagreements({"old": scan(0), "new": again[away(again) < 20]})
    assert (found.first if found.rise > 0 else found.second) == "new"
    assert np.array([found.low, found.high]) == pytest.approx(np.outer([22, 38], [1, 1]), abs=3)


def test_overlapping_strips_and_tiles_that_meet_at_a_wall_agree():
    first, second = (raised(p, 10 * (p[:, 0] + p[:, 1] > 60)) for p in (scan(0), scan(1)))
    assert not disagreements({"a": first[first[:, 0] < 40], "b": second[second[:, 0] > 20]})
    assert not disagreements({"a": first[first[:, 2] < 105], "b": second[second[:, 2] > 105]})


def test_a_thin_layer_is_not_swamped_by_the_wide_hole_that_it_touches():
    first, second = (raised(p, np.sin(p[:, 0] / 2.5) * (p[:, 1] > 36)) for p in (scan(0), scan(1)))
    second = raised(second, 0.08 * (away(second, (30, 20)) < 14))
    found = compare_surfaces(*(fitted(p[away(p, (30, 44)) > 12]) for p in (first, second)))
    layer, volume = found.regions[0], 0.08 * np.pi * 14**2
    assert layer.unseen_area > 200
    assert abs(layer.volume - volume) < layer.volume_uncertainty < volume
