"""The numbers in the page's tables and charts, against pandas and SciPy on the stored rows."""

import base64
import io

import numpy as np
import plotly.graph_objects as go
import pytest
from PIL import Image
from plotly.offline import get_plotlyjs
from scipy import stats
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist

from orbitlib.report import clouds
from orbitlib.report.cards import Limits
from tests.manifold.cases import CORNER, hills
from tests.report.conftest import LINK, PILES, Report, write_images


def near(values):
    return pytest.approx(list(values), rel=1e-5)


def figures_in(value):
    if isinstance(value, dict) and "chart" in value:
        yield value["chart"]
    elif isinstance(value, dict | list):
        for entry in value.values() if isinstance(value, dict) else value:
            yield from figures_in(entry)


def scenes(report, job):
    """By name, each view's traces and its note."""
    named = report.block(job, "The cloud and its fit", "views")["named"]
    return {
        name: ({trace["name"]: trace for trace in figure["chart"]["data"]}, note["note"])
        for name, (figure, note) in named
    }


def places(trace):
    return np.column_stack([trace[key] for key in "xyz"])


def limit(monkeypatch, **smaller):
    limits = Limits(**vars(Limits.among(1)) | smaller)
    monkeypatch.setattr(Limits, "among", lambda jobs: limits)


def test_plotly_knows_every_attribute(report):
    """Its script passes over an unknown one in silence, but its Python classes refuse it."""
    figures = list(figures_in(report.cards))
    assert len(figures) > 25
    for figure in figures:
        go.Figure(figure)


def test_histograms_class_planes_and_growth(report, stored):
    images = stored("lyapunov", "photos")
    for title, column in (("Leading", "exponent"), ("Random", "perturbation_exponent")):
        bars = report.traces("photos", f"{title} direction")["images"]
        counts, edges = np.histogram(images[column], 22)
        assert bars["y"] == list(counts[counts > 0])
        assert bars["x"] == near(((edges[1:] + edges[:-1]) / 2)[counts > 0])
        plane = report.traces("photos", f"{title} direction: classes by mean and variance")["class"]
        classes = images.groupby("label")[column].agg(["mean", "var"]).dropna()
        assert sorted(plane["text"]) == list(classes.index)
        assert plane["x"] == near(classes["mean"][plane["text"]])
        assert plane["y"] == near(classes["var"][plane["text"]])
    lines = report.traces("photos", "Growth along depth")
    for name, column in (("random", "layer_noise_growth"), ("leading", "layer_growth")):
        profiles = np.stack(images[column])
        assert lines[f"{name} direction"]["x"] == ["input", "0", "1"]
        assert lines[f"{name} direction"]["y"] == near([0, *np.median(profiles, axis=0)])
        assert lines[f"{name}, 95% of images"]["y"] == near([0, *np.quantile(profiles, 0.95, 0)])
    assert lines["most sensitive image"]["y"] == near([0, *profiles[images.exponent.argmax()]])


def test_the_whole_spectrum_is_that_of_the_pixels(report, store):
    """Under tanh(gain · x), each pixel has the singular value gain / cosh²(gain · x)."""
    files = sorted((store.parent / "numbered").rglob("*.png"))
    pixels = np.stack([np.ravel(Image.open(file)) for file in files]) / 255
    densities, entropies = report.traces("spectra", "Density of the spectrum"), []
    for name, gain in (("epoch-1.safetensors", 0.5), ("epoch-5.safetensors", 2)):
        logs = np.log(gain / np.cosh(gain * pixels) ** 2)
        entropies.append(logs.clip(0).sum(1) / np.log(2))
        x, y = (np.array(densities[name][key], float) for key in "xy")
        counts = np.nan_to_num(y) * (x[1] - x[0])
        assert counts.sum() == pytest.approx(192, rel=1e-3)
        assert counts @ x / 192 == pytest.approx(logs.mean(), abs=1e-3)
        assert np.cov(x, aweights=counts, ddof=0) == pytest.approx(logs.var(), abs=0.01)
    curve = report.traces("spectra", "Entropy over training")["all classes"]
    assert (curve["x"], curve["y"]) == ([1, 5], pytest.approx(np.mean(entropies, 1), rel=1e-3))
    classes = report.table("spectra", "Entropy by class").set_index("Class")
    assert sorted(classes.index) == ["007", "1-2", "2020"]
    for label, row in classes.iterrows():
        own = entropies[1][[file.parent.name == label for file in files]]
        truth = [own.mean(), *stats.ttest_1samp(own, 0).confidence_interval()]
        shown = row[["Entropy, bits a layer", "95% from", "95% to"]]
        assert list(shown) == pytest.approx(truth, rel=1e-3)


def test_an_estimated_density_is_drawn_only_where_it_is_resolved(tmp_path):
    page = Report(write_images(tmp_path / "store", 5000, 1, ["a"]))
    curve = page.traces("made", "Density of the spectrum")["images"]
    assert curve["x"][0] == 0
    assert curve["y"][:4] == pytest.approx(1.5 * stats.norm.pdf(curve["x"][:4]), rel=0.15)


def test_a_page_stays_small_however_large_the_store(report, tmp_path):
    large = Report(write_images(tmp_path / "store", 20_000, 10_000, list("abcd")))
    sizes = [each.file.stat().st_size - len(get_plotlyjs().encode()) for each in (report, large)]
    assert max(sizes) < 1_000_000


def test_accuracy_by_class_has_wilsons_intervals(report, stored):
    images, shown = stored("lyapunov", "photos"), report.table("photos", "Accuracy by class")
    for _, row in shown.iterrows():
        correct = images.correct[images.label == row.Class]
        wilson = stats.binomtest(correct.sum(), len(correct)).proportion_ci(method="wilson")
        found = row[["Accuracy, %", "95% from", "95% to"]] / 100
        assert list(found) == near([correct.mean(), *wilson])
    worst = shown.iloc[0][["Class", "Most often taken for", "Beyond chance"]]
    assert list(worst) == ["green", "red", "lower"]


def test_of_too_many_classes_both_ends_are_kept(store, stored, monkeypatch):
    limit(monkeypatch, rows=20)
    ranked = list(stored("lyapunov", "photos").groupby("label").exponent.mean().nlargest(99).index)
    table = Report(store, "photos").block("photos", "Sensitivity by class", "table")
    assert [row[0] for row in table["rows"]] == ranked[:10] + ranked[-10:]
    assert table["total"] == len(ranked)


def test_training_is_drawn_against_its_steps(report, stored):
    images = stored("lyapunov", "training").assign(percent=lambda frame: 100 * frame.correct)
    for title, column in {
        "Exponent": "exponent",
        "Relative growth": "relative_log_growth",
        "Accuracy": "percent",
    }.items():
        lines = report.traces("training", f"{title} over training")
        for name, own in {"all classes": images, "007": images[images.label == "007"]}.items():
            assert lines[name]["x"] == [1, 5, 20]
            assert lines[name]["y"] == near(own.groupby("step")[column].mean())
    figures = dict(report.block("training", "", "figures"))
    assert figures["Mean exponent"] == pytest.approx(
        images.exponent[images.step == 20].mean(), 1e-5
    )


def test_galleries_hold_the_extremes_and_their_pictures(report, stored, store):
    images = stored("lyapunov", "photos")
    for title, chosen in {
        "Most sensitive images": images.nlargest(8, "exponent"),
        "Least sensitive images": images.nsmallest(8, "exponent"),
        "Most fragile images": images.nsmallest(8, "boundary_distance"),
    }.items():
        shown = report.block("photos", title, "gallery")
        assert [image["path"] for image in shown] == list(chosen.path)
    picture = Image.open(io.BytesIO(base64.b64decode(shown[0]["picture"].partition(",")[2])))
    np.testing.assert_array_equal(picture, Image.open(store.parent / shown[0]["path"]))


def test_an_image_that_has_changed_since_has_no_picture(store, report):
    first, second, *_ = report.block("photos", "Most sensitive images", "gallery")
    file = store.parent / first["path"]
    content = file.read_bytes()
    try:
        Image.new("RGB", (8, 8)).save(file)
        shown = Report(store, "photos").block("photos", "Most sensitive images", "gallery")
    finally:
        file.write_bytes(content)
    assert [image["picture"] for image in shown[:2]] == [None, second["picture"]]


def test_a_run_without_exponents_has_only_its_figures_and_settings(report):
    assert report.titles("gate") == ["", "Settings that decide the numbers"]


def test_regions_have_one_number_on_the_map_and_in_the_table(report):
    figure, regions = (
        report.block("site", "What moved", "chart"),
        report.table("site", "What moved"),
    )
    marks, (colours,) = figure["layout"]["annotations"], figure["data"]
    assert [mark["text"] for mark in marks] == list(map(str, regions.Region)) == ["1", "2"]
    for mark, peak, (place, height) in zip(marks, regions["Peak, m"], PILES.items(), strict=True):
        assert [mark["x"], mark["y"]] == pytest.approx(CORNER[:2] + place, abs=1)
        row, column = (np.abs(np.subtract(colours[key], mark[key])).argmin() for key in "yx")
        assert [peak, colours["z"][row][column]] == pytest.approx([height] * 2, rel=0.2)


def test_a_surface_lies_on_its_cloud_near_the_origin(report, stored):
    traces, _ = scenes(report, "site")["the fit"]
    layout = report.block("site", "The cloud and its fit", "views")["named"][0][1][0]["chart"][
        "layout"
    ]
    titles = [layout["scene"][f"{key}axis"]["title"]["text"] for key in "xyz"]
    assert titles == ["x − 500,000", "y − 4,000,000", "z"]
    x, y, z = places(traces["the fit"]).T
    assert np.median(np.abs(z - hills(x, y))) < 0.05
    cloud = np.stack(stored("points", "site").coordinates) - CORNER
    assert KDTree(cloud).query(places(traces["points"]))[0].max() < 0.002
    assert set(scenes(report, "site")["all classes"][0]) == {"west", LINK, "worst points"}


def test_the_worst_points_have_one_number_in_the_view_and_in_the_table(report, stored):
    points = stored("points", "site")
    worst = points.loc[points.cross_fitted_error.fillna(points.error).nlargest(15).index]
    table, rings = (
        report.table("site", "Worst-fitted points"),
        scenes(report, "site")["the fit"][0]["worst points"],
    )
    assert list(table.Row) == list(map(str, worst.row))
    assert list(map(str, table.Point)) == rings["text"]
    np.testing.assert_allclose(places(rings), np.stack(worst.coordinates) - CORNER, atol=0.001)


def test_charts_are_ranked_by_their_error(report, stored):
    means = stored("points", "site").groupby("chart").error.mean().sort_values(ascending=False)
    table = report.table("site", "Error by chart")
    assert (list(table.Chart), list(table.Mean)) == (list(means.index), near(means))


def test_curves_in_five_dimensions_are_projected_class_by_class(report):
    views = scenes(report, "curves")
    assert list(views) == ["all classes", "small", LINK]
    for name, radius in (("small", 1), (LINK, 2)):
        traces, note = views[name]
        assert "three of 5 dimensions, hold 100.0%" in note
        for drawn in ("points", "points of the fit"):
            assert pdist(places(traces[drawn])).max() == pytest.approx(2 * radius, rel=0.1)
    assert list(report.table("curves", "Fits").Status) == ["fitted", "fitted", "too_small"]


def test_without_coordinates_the_fit_is_drawn_alone(report):
    traces, note = scenes(report, "bare")["the fit"]
    assert (list(traces), "kept no coordinates" in note) == (["the fit"], True)


def test_without_its_model_the_points_are_drawn_alone(copy):
    next((copy / "models/disc").rglob("*.safetensors")).unlink()
    traces, note = scenes(Report(copy, "disc"), "disc")["the fit"]
    assert (list(traces), "no such file" in note) == (["points", "worst points"], True)


def test_a_large_cloud_is_sampled_evenly_and_a_large_mesh_gives_way(store, monkeypatch):
    limit(monkeypatch, points=800)
    monkeypatch.setattr(clouds, "_TRIANGLES_A_POINT", 0.1)
    traces, _ = scenes(Report(store, "site"), "site")["the fit"]
    counts = np.histogram(traces["points"]["x"], [0, 50, 100])[0]
    assert counts == pytest.approx([400, 400], rel=0.15)
    assert len(traces["points of the fit"]["x"]) == 200


def test_the_phase_diagram_has_each_cell_in_its_place(report, stored):
    traces, cells = report.traces("sweep", "Phase diagram"), stored("ensemble", "sweep")
    grid = traces["exponent"]
    for cell in cells.itertuples():
        row, column = np.digitize(cell.width, grid["y"]), np.digitize(cell.variance, grid["x"])
        assert grid["z"][row - 1][column - 1] == pytest.approx(cell.exponent, rel=1e-5)
    assert traces["chaotic beyond chance"]["x"] == [4, 8]
    assert report.traces("relu", "Phase diagram")["a network dies: −∞"]["y"] == [1]
