import numpy as np
import pytest

LABELS = ["roof", "road", "tree"]


def fit(**columns):
    row = {
        "fit_id": "0",
        "status": "fitted",
        "points": 100,
        "radius": 1.0,
        "unit": "m",
        "charts": 8,
    }
    row |= {"test_error": 0.01, "pca_error": 0.5, "p95_error": 0.03} | columns
    return {name: [value] for name, value in row.items()}


def points(scale, fit_ids="0"):
    """With this many, a scale of 1.05 in the trees' errors is far beyond chance."""
    labels = np.repeat(LABELS, 8000)
    errors = np.random.default_rng(0).gamma(20, 0.002, len(labels))
    return {
        "fit_id": np.repeat(list(fit_ids), len(labels) // len(fit_ids)),
        "row": np.arange(len(labels)),
        "label": labels,
        "split": ["test"] * len(labels),
        "error": errors * np.where(labels == "tree", scale, 1),
    }


def test_a_fit_that_is_worse_than_pca_is_never_praised_for_its_small_error(night):
    found = night("fit", fits=fit(status="worse_than_pca", test_error=1e-4, pca_error=5e-5))
    assert [(each.level, each.headline) for each in found.values()] == [
        ("changed", "The fit is worse than PCA"),
        ("ok", "There is no earlier run to compare with"),
        ("ok", "Held-out points lie 0.0001 m from the fit, on average"),
    ]


@pytest.mark.parametrize("is_closer", [False, True])
def test_local_pca_is_called_closer_only_if_the_points_show_it(night, is_closer):
    found = night("fit", fits=fit(local_pca_error=0.005, behind_local_pca=is_closer))["closeness"]
    assert found.headline.endswith("local PCA is closer") == is_closer


def test_a_lower_mean_on_a_handful_of_points_is_no_win_over_pca(night):
    found = night("fit", fits=fit(test_points=4, beats_pca=False, intrinsic_dimension=2.04))
    assert found["closeness"].detail.endswith(
        "On 4 test points, the fit does not beat PCA beyond chance. "
        "The intrinsic dimension is about 2.0."
    )


def test_falling_behind_local_pca_is_no_regression_but_falling_behind_pca_is(night):
    statuses = ("fitted", "worse_than_local_pca", "worse_than_pca")
    _, behind, poor = (night("fit", fits=fit(status=status)) for status in statuses)
    assert ("status" in behind, poor["status"].level) == (False, "regressed")


def test_a_tolerance_that_was_met_and_is_now_missed_is_a_regression(night):
    levels = [
        night("fit", {"tolerance": 0.05}, fits=fit(p95_error=reached))["tolerance"].level
        for reached in (0.06, 0.05, 0.06, 0.07, None)
    ]
    assert levels == ["changed", "ok", "regressed", "changed", "changed"]


@pytest.mark.parametrize(("most", "remedy"), [(None, "noise."), (8, "Allow more --charts.")])
def test_a_missed_tolerance_has_its_likely_cause(night, most, remedy):
    found = night("fit", {"tolerance": 0.01, "charts": most}, fits=fit())["tolerance"]
    assert found.detail.startswith("With 8 charts, 95% of held-out points lie within 0.03 m.")
    assert found.detail.endswith(remedy)


@pytest.mark.parametrize("fit_ids", ["0", "012"], ids=["one fit", "per class"])
@pytest.mark.parametrize(("scale", "worst"), [(1.05, []), (1.3, ["tree"])])
def test_a_class_fits_worst_only_by_enough_to_matter(night, fit_ids, scale, worst):
    fits = {name: values * len(fit_ids) for name, values in fit().items()}
    fits |= {"fit_id": list(fit_ids), "label": LABELS[: len(fit_ids)]}
    found = night("fit", points=points(scale, fit_ids), fits=fits)
    assert found["class_error"].numbers["above"] == worst


def test_a_class_whose_error_grows_is_a_regression(night):
    _, steady, worse = (
        night("fit", points=points(s), fits=fit()).get("error") for s in (1, 1.05, 2.05)
    )
    assert (steady.level, worse.level) == ("ok", "regressed")
    assert worse.detail == "Its mean rose from 0.042 m to 0.082 m in tree."


def test_ground_that_has_changed_may_be_harder_to_fit(night):
    night("fit", points=points(1), fits=fit())
    volumes = {name: [1] for name in ("fill", "cut", "net", "net_uncertainty", "area", "regions")}
    found = night("fit", points=points(2), fits=fit(), volumes=volumes)
    assert (found["error"].level, next(iter(found))) == ("changed", "movement")
