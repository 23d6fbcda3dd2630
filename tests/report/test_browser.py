"""The page in headless Chromium, on one store that holds every awkward case."""

from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image

from orbitlib import OrbitAtlas, compare_surfaces
from orbitlib.lyapunov.ensemble import ensemble_cell
from orbitlib.store.fits import change_rows
from orbitlib.store.notes import Due, note_due
from orbitlib.store.publishing import open_run
from tests.manifold.cases import CORNER, terrain

MARKUP = """<img src=x onerror="window.ran=1"></script><!--<b>'; DROP TABLE usable; {{ 1 }}"""
PAINTED = """canvas => {
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
    copy.drawImage(canvas, 0, 0);
    const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
    const pixels = new Uint32Array(data.buffer);
    return pixels.filter((pixel) => pixel !== pixels[0]).length;
}"""


def fill_store(lab, model, cloud):
    rows = lab.images([f"class {index}" for index in range(11)] + [None, "__proto__", MARKUP], 4)
    rows += [row | {"path": "alone.png", "label": "alone"} for row in lab.images(["alone"], 1)]
    images = lab.photograph(rows)
    lab.lyapunov(rows, images=images)
    for row in rows:
        if row["label"] == MARKUP:
            row["relative_log_growth"] += 2
            row["exponent"] += 0.2
    rows[0] |= {"exponent": -np.inf, "layer_growth": [-np.inf, np.nan, None]}
    rows[1] |= {"margin": np.nan, "perturbation_exponent": -np.inf, "layer_growth": None}
    lab.lyapunov(rows, rejects=[{"source": MARKUP, "reason": MARKUP}], images=images, model=MARKUP)
    lab.lyapunov(lab.images([None], 1), "single", images=str(lab.folder / "moved"))
    for _ in range(2):
        lab.lyapunov([], "empty")

    labels = np.where(cloud["times"][:, 0] > 0, MARKUP, "plain")
    lab.fit({None: cloud | {"label": labels}}, model=model, columns=["x", "y", MARKUP])
    lab.fit({None: cloud}, "bare", model=model, keep="none")
    broken = {"coordinates": np.ones((4, 5)), "times": np.zeros((4, 1))}
    broken["error"] = np.array([np.nan, np.inf, 0, 0])
    lab.fit({"a": broken, None: broken}, "broken", dim=1, radius=0.0, history=None)
    lab.fit({"a": {"error": np.full(3, np.nan)}}, "tiny", status="too_small")
    lab.fit({}, "nothing")
    lab.series({1: [], 2: []}, "no-steps")
    lab.ensemble(
        [
            asdict(ensemble_cell(activation, width, variance, depth=20, networks=2))
            for activation in ("tanh", "relu")
            for width in (1, 16)
            for variance in (0.5, 16)
        ]
    )
    lab.ensemble([], "no-cells")
    with open_run(lab.store, "of-another-kind", "census") as draft:
        draft.publish(settings="{}", rows=3)


@pytest.fixture(scope="module")
def written(shared_lab, disc):
    fill_store(shared_lab, *disc)
    shared_lab.report()
    return shared_lab.output


@pytest.fixture
def page(visit, written):
    return visit(written)


def test_the_charts_are_drawn(page):
    for job, titles in {
        "photos": [
            *("Leading direction", "Random direction", "Classes by mean and variance"),
            *("Within-class against overall variance", "Growth along depth"),
            *("Exponent against margin", "Classes across runs"),
        ],
        "scan": ["Times", "Learning curve"],
        "sweep": ["Phase diagram: tanh", "Phase diagram: relu", "Against mean field: tanh"],
    }.items():
        for title in titles:
            box = page.card(job, title).locator(".marks").evaluate("g => g.getBBox().height")
            assert box > 100, title
    assert page.locator("#job-sweep .mean-field").count() == 2
    assert page.locator("#job-photos .shift").count() == 1
    assert page.locator("#job-photos img").first.evaluate("image => image.naturalWidth") == 176
    assert page.locator("#job-single .path").first.inner_text() == "0/0.png"
    shown = page.locator("main").inner_text()
    assert not [word for word in ("NaN", "undefined", "Infinity", "[object") if word in shown]


def test_markup_in_a_class_name_is_text(page):
    assert page.locator(".answer").filter(has_text=MARKUP).count() >= 2
    for title in ("Classes", "Shifts", "Classes that changed"):
        assert page.card("photos", title).locator("td").first.inner_text() == MARKUP
    assert page.locator("b, img[src=x]").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_class_table_sorts_and_filters(page):
    classes = page.card("photos", "Classes")
    for _ in range(2):
        classes.get_by_text("Mean", exact=True).click()
    means = [float(text) for text in classes.locator("td:nth-child(4)").all_inner_texts()]
    assert len(means) == 10
    assert means == sorted(means)
    classes.locator("input").fill(" Alone ")
    cells = classes.locator("td").all_inner_texts()
    assert (cells[0], cells[1], cells[5]) == ("alone", "1", "–")
    classes.locator("input").fill("")
    classes.get_by_text("Show all").click()
    assert classes.locator("tbody tr").count() == 15


def test_the_cloud_can_be_turned_and_recoloured(page):
    for job in ("bare", "scan"):
        canvas = page.locator(f"#job-{job} canvas")
        canvas.hover()
        assert canvas.evaluate(PAINTED) > 5000
    before, box = canvas.evaluate(PAINTED), canvas.bounding_box()
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2 - 90)
    page.mouse.up()
    page.settle()
    assert canvas.evaluate(PAINTED) < 0.8 * before  # the disc is now seen nearly edge on
    page.locator("#job-scan").get_by_text("Reset view").click()
    page.settle()
    assert canvas.evaluate(PAINTED) == before
    for select in page.locator("#job-scan select, #job-photos select").all():
        select.select_option(index=1)
    assert MARKUP in page.card("scan", "The cloud and its manifold").locator(".legend").inner_text()


def test_terrain_has_its_relief_and_a_map_of_what_moved(visit, lab):
    first, second = terrain(2000, 0, noise=0.02), terrain(2000, 1, noise=0.02)
    second[:, 2] += np.maximum(5 - np.hypot(*(second - CORNER - [25, 75, 0]).T[:2]) / 3, 0)
    before, after = (OrbitAtlas().fit(scan) for scan in (first, second))
    moved = change_rows(compare_surfaces(before, after), "r1")
    found = after.project(second)
    cloud = {"coordinates": second, "times": found.times, "error": found.errors}
    columns = {"charts": 1, "fields": "spline", "vertical_rmse": after.vertical_rmse_}
    lab.fit({None: cloud | {"chart": found.charts}}, model=after, tables=moved, **columns)
    lab.report()
    page = visit(lab.output)
    for title in ("Shaded relief", "What moved"):
        assert page.card("scan", title).locator("img").evaluate("i => i.naturalWidth") > 50
    source = page.card("scan", "What moved").locator("img").get_attribute("src")
    picture = np.array(Image.open(urlopen(source)).convert("RGBA"), int)
    is_fill = picture[..., 2] > picture[..., 0] + 50
    assert np.argwhere(is_fill).mean(axis=0) / is_fill.shape == pytest.approx([0.25] * 2, abs=0.04)
    assert page.card("scan", "Regions that changed").locator("tbody tr").count() == 1


def test_a_page_that_is_left_open_says_when_its_night_is_overdue(visit, lab):
    lab.ensemble([])
    due = datetime.now(UTC) + timedelta(days=1)
    note_due(lab.store, "nightly", Due(["sweep"], due, due + timedelta(hours=1)))
    lab.report()
    page = visit(lab.output)
    notice = page.get_by_text("older than its schedule allows")
    assert (notice.count(), notice.is_visible()) == (1, False)
    page.clock.set_fixed_time(due + timedelta(hours=2))
    page.evaluate("showOverdue()")
    assert notice.is_visible()
