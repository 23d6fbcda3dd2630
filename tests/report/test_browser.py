"""The page in headless Chromium: at a desk, in the dark, on a phone, on paper and by keyboard."""

import io
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from orbitlib.store.layout import Store
from orbitlib.store.notes import Due, note_due
from tests.report.conftest import FILLERS, LINK, Report, write_images

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
VIEW = "The cloud and its fit"


@pytest.fixture
def page(visit, report):
    return visit(report.file)


def cells(card, table=0):
    rows = card.locator("tbody").nth(table).locator("tr").all_inner_texts()
    return [row.split("\t") for row in rows]


def picture(element):
    return np.array(Image.open(io.BytesIO(element.screenshot())).convert("RGB"), int)


def coloured(pixels):
    return (np.ptp(pixels, axis=2) > 25).mean()


def test_every_chart_is_drawn_and_has_its_values_by_keyboard(page, report):
    drawn = 0
    for plot in page.locator(".plot").all():
        plot.scroll_into_view_if_needed()
        plot.locator(".trace, .hm, .imagelayer image, canvas").first.wait_for(state="attached")
        drawn += 1
    buttons = page.get_by_role("button", name="Values", exact=True)
    assert drawn == buttons.count() + 1 > 25  # a relief has no values
    tables = page.locator("table").count()
    for button in buttons.all():
        button.press("Enter")
    assert page.locator("table").count() == tables + buttons.count()
    shown = page.locator("main").inner_text()
    assert not [
        word for word in ("NaN", "undefined", "Infinity", "[object", "null") if word in shown
    ]


def test_the_table_of_values_holds_the_charts_numbers(page, stored):
    card = page.card("training", "Exponent over training")
    card.get_by_role("button", name="Values").press("Enter")
    means = stored("lyapunov", "training").groupby("step").exponent.mean()
    rows = [row for row in cells(card) if row[0] == "all classes"]
    assert card.locator("th").all_inner_texts() == ["Series", "step", "mean exponent"]
    assert [int(row[1]) for row in rows] == [1, 5, 20]
    assert [float(row[2].replace("−", "-")) for row in rows] == pytest.approx(list(means), rel=1e-3)


def test_a_label_that_holds_a_link_stays_text(page):
    assert page.locator(".headline").filter(has_text=LINK).count() == 1
    classes = page.card("photos", "Sensitivity by class")
    assert cells(classes)[0][0] == LINK
    assert classes.locator(".ytick").first.text_content() == f"{LINK[:20]}…"

    runs = page.card("photos", "Classes across runs")
    runs.locator("select").select_option(LINK)
    runs.locator(".legendtext", has_text=LINK).wait_for()
    plane = page.card("photos", "Leading direction: classes by mean and variance")
    plane.locator(".point").first.hover(force=True)
    assert LINK in plane.locator(".hovertext").text_content()
    view = page.card("curves", VIEW)
    view.locator(".legendtext", has_text=LINK).wait_for()

    assert page.locator(".plot a, main b, img[src=x], [href*=invalid]").count() == 0
    assert page.evaluate("window.ran") is None


def test_thumbnails_are_decoded_and_fill_their_places(page):
    thumbnails = page.card("photos", "Most sensitive images").locator("img")
    widths = thumbnails.evaluate_all("all => all.map(each => [each.naturalWidth, each.width > 99])")
    assert widths == [[8, True]] * 8


def test_a_blocks_name_stays_text_and_has_a_place_for_each_call(visit, tmp_path):
    store = write_images(tmp_path / "store", 4, 2, ["007", LINK, "007"])
    card = visit(Report(store).file).card("made", "Growth along depth")
    assert card.locator(".xtick").all_text_contents() == ["input", "007", LINK, "007 (2)"]
    assert card.locator("a").count() == 0


def test_no_button_sends_a_chart_away(page):
    toolbar = page.card("photos", "Leading direction").locator(".modebar-btn")
    titles = toolbar.evaluate_all("buttons => buttons.map(button => button.dataset.title)")
    assert titles == ["Zoom", "Pan", "Zoom in", "Zoom out", "Reset axes"]


def test_labels_that_look_like_numbers_or_dates_stay_labels(page):
    ticks = page.card("training", "Accuracy by class").locator(".ytick").all_text_contents()
    assert ticks == ["007", "1-2", "2020"]


def test_a_zoomed_chart_downloads_as_svg_in_the_colours_of_paper(visit, report):
    card = (page := visit(report.file, color_scheme="dark")).card(
        "training", "Exponent over training"
    )
    assert picture(card.locator(".plot")).mean() < 60
    assert card.locator(".xtick").all_text_contents()[-1] == "20"
    card.locator(".plot").hover()
    card.locator("[data-title='Zoom in']").click()
    ticks = card.locator(".xtick").all_text_contents()
    with page.expect_download() as download:
        card.get_by_text("Download SVG").press("Enter")
    svg = ElementTree.parse(download.value.path()).getroot()
    words = set(svg.itertext())
    assert {"step", "mean exponent", *ticks} <= words
    assert "20" not in words
    assert "255, 255, 255" in svg[0].get("style")


def test_a_table_sorts_filters_and_keeps_the_focus_on_the_screen(page):
    classes = page.card("photos", "Sensitivity by class")
    for _ in range(2):
        classes.get_by_role("button", name="Mean exponent").click()
    means = [float(row[2].replace("−", "-")) for row in cells(classes)]
    assert (len(means), means) == (10, sorted(means))
    for button, rows in (("Show all", 72), ("Show fewer", 10)):
        classes.get_by_text(button).press("Enter")
        box = page.locator(":focus").bounding_box()
        assert (len(cells(classes)), 0 <= box["y"] < page.viewport_size["height"]) == (rows, True)
    classes.locator("input").fill(" KIND 07")
    assert [row[0] for row in cells(classes)] == ["kind_07"]


def test_the_cloud_is_drawn_with_its_numbers_and_turns_under_the_mouse(page):
    plot = page.card("site", VIEW).locator(".plot")
    plot.locator(".annotation-text", has_text="15").wait_for()
    plot.hover(position={"x": 30, "y": 60})
    assert coloured(picture(plot)) > 0.05
    box = plot.bounding_box()
    page.mouse.down()
    # One short, level move: Plotly turns further for each step that a slow frame spans.
    page.mouse.move(box["x"] + 130, box["y"] + 60)
    page.mouse.up()
    eye = plot.evaluate("plot => plot.layout.scene.camera.eye")
    assert abs(np.arctan2(eye["y"], eye["x"]) - np.arctan2(-1.45, 0.6)) > 0.3


def test_a_phone_needs_no_sideways_scrolling_and_a_finger_scrolls_over_a_chart(visit, report):
    page = visit(report.file, **PHONE)
    for job, title in (("site", "What moved"), ("photos", "Sensitivity by class")):
        card = page.card(job, title)
        assert 150 < card.locator(".nsewdrag").bounding_box()["width"] < 390
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    card.locator(".scroll").evaluate("frame => frame.scrollLeft = 1e4")
    name, *_, last = (
        cell.bounding_box() for cell in card.locator("tbody tr").first.locator("td").all()
    )
    assert 0 < name["x"] < name["x"] + name["width"] < last["x"] < last["x"] + last["width"] < 390

    histogram = page.card("photos", "Leading direction")
    histogram.locator(".point").first.tap(force=True)
    histogram.locator(".hovertext").wait_for()
    box, scrolled = histogram.locator(".nsewdrag").bounding_box(), page.evaluate("scrollY")
    session = page.context.new_cdp_session(page)
    for step in range(6):
        finger = [{"x": 200, "y": box["y"] + 20 + 25 * step}]
        kind = "touchMove" if step else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": finger})
    page.wait_for_function(f"scrollY < {scrolled}")


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="poppler-utils is not installed")
def test_paper_has_every_row_and_chart_in_light_colours(visit, store, tmp_path):
    page = visit(Report(store, "photos").file, color_scheme="dark")
    classes = page.card("photos", "Sensitivity by class")
    classes.locator("input").fill("kind_07")
    page.pdf(path=tmp_path / "photos.pdf", format="A4")
    assert len(cells(classes)) == 1
    text = subprocess.check_output(
        ["pdftotext", "-layout", tmp_path / "photos.pdf", "-"], text=True
    )
    assert [label for label in FILLERS[:-1] if label not in text] == []
    assert sum("Largest" in sheet for sheet in text.split("\f")) > 1
    assert "running median" in text  # the legend of a chart that was never on the screen


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="poppler-utils is not installed")
@pytest.mark.parametrize("was_seen", [False, True])
def test_paper_has_the_cloud(visit, store, tmp_path, was_seen):
    page = visit(Report(store, "site").file, color_scheme="dark")
    if was_seen:
        page.card("site", VIEW)
    page.pdf(path=tmp_path / "site.pdf", format="A4")
    text = subprocess.check_output(["pdftotext", tmp_path / "site.pdf", "-"], text=True)
    number = next(n for n, sheet in enumerate(text.split("\f"), 1) if "worst points" in sheet)
    one_sheet = ["-f", str(number), "-l", str(number), "-r", "40", "-png"]
    content = subprocess.check_output(["pdftoppm", *one_sheet, tmp_path / "site.pdf"])
    sheet = np.array(Image.open(io.BytesIO(content)).convert("RGB"), int)
    assert (sheet.mean() > 200, coloured(sheet) > 0.02) == (True, True)


def test_a_page_that_is_left_open_says_when_its_night_is_overdue(visit, copy):
    due = datetime.now(UTC) + timedelta(days=1)
    note_due(Store.existing(copy), "nightly", Due(["sweep"], due, due + timedelta(hours=1)))
    page = visit(Report(copy, "sweep").file)
    notice = page.get_by_text("older than its schedule allows")
    assert (notice.count(), notice.is_visible()) == (1, False)
    page.clock.set_fixed_time(due + timedelta(hours=2))
    page.evaluate("showOverdue()")
    assert notice.is_visible()
