"""A second night's report as it is read: at a desk, on paper, on a phone and by keyboard."""

import io
import re
import shutil
import subprocess

import numpy as np
import pytest
from PIL import Image

LABELS = [f"kind-{index:03}" for index in range(102)]
LONG = "a/folder/" * 6 + "with_a_very_long_name_and_no_space_in_it_at_all.png"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
BLUE = (0x2F, 0x62, 0xC9)


@pytest.fixture(scope="module")
def written(shared_lab, hill):
    lab, rows = shared_lab, shared_lab.images(LABELS, each=4, step=0.001)
    for index, row in enumerate(rows):
        row |= {"correct": index % 5 > 0, "predicted_label": "x", "boundary_distance": 1 + index}
    rows[0] |= {"path": LONG, "exponent": 0.6}
    lab.lyapunov(rows)
    added = [
        row | {"path": f"new/{n}.png", "sha256": n} for n, row in zip("abc", rows[4:7], strict=True)
    ]
    rejects = [{"source": f"bad/{n}.png", "reason": "corrupt"} for n in range(12)]
    lab.lyapunov(rows[:-4] + added, rejects=rejects)
    lab.series({step: lab.images(["p", "q"], seed=step, first=50) for step in (1, 5, 20)})
    lab.fit({None: hill[1]}, model=hill[0], charts=6, local_pca_error=0.02, history=None)
    far = hill[1]["coordinates"].copy()
    far[hill[1]["error"].argmax(), 2] += 40
    lab.fit({None: hill[1] | {"coordinates": far}}, "strays", history=None)
    lab.ensemble(
        [
            {"activation": "tanh", "width": width, "variance": variance, "exponent": variance - 2}
            for width in (4, 64)
            for variance in (1, 4)
        ]
    )
    lab.report()
    return lab.output


def cells(card):
    return [row.split("\t") for row in card.locator("tbody tr").all_inner_texts()]


def test_the_second_night_is_spelt_out(visit, written):
    page = visit(written)
    assert page.locator(".answer", has_text="vanished").inner_text() == "1 class vanished: kind-101"
    classes = cells(page.card("photos", "Classes that changed"))
    assert [row[:4] for row in classes] == [
        ["kind-101", "vanished", "4", "0"],
        ["kind-001", "changed", "4", "7"],
    ]
    assert classes[0][5] == "–"
    assert cells(page.card("photos", "Files that changed")) == [
        *([f"new/{name}.png", "added", "kind-001"] for name in "abc"),
        *([f"101/{number}.png", "removed", "kind-101"] for number in range(4)),
    ]
    means = page.card("photos", "Classes across runs")
    means.locator("select").select_option("kind-101 (gone)")
    page.settle()
    for key in ("Home", "ArrowUp"):
        means.locator(".plot").press(key)
    assert re.fullmatch(
        rf"kind-101 \(gone\), .*: {classes[0][4][:4]}\d", means.locator(".readout").inner_text()
    )
    assert page.locator(".finding", has_text="vanished").locator("li").count() > 4
    assert cells(page.card("photos", "New rejects"))[0] == ["bad/0.png", "corrupt"]
    rejects = page.card("photos", "Rejects")
    assert "And 9 more" in rejects.inner_text()
    rejects.locator("code").click()
    assert page.evaluate("String(getSelection())").startswith("orbit query ")


def test_paths_are_text_and_a_clipped_interval_is_marked(visit, written):
    page = visit(written)
    page.card("photos", "Most sensitive images").get_by_text(LONG).click()
    assert page.evaluate("String(getSelection())").strip() == LONG
    classes = page.card("photos", "Classes")
    arrows = [row.locator(".clipped").count() for row in classes.locator("tbody tr").all()]
    assert arrows[0] > 0  # the class of the one wild image
    assert 0 in arrows


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="poppler-utils is not installed")
def test_print_has_every_class_column_and_colour(visit, written, tmp_path):
    page = visit(written, color_scheme="dark")
    classes = page.card("photos", "Classes")
    classes.get_by_text("Show all").click()
    expected = [" ".join(" ".join(row).split()) for row in cells(classes)]
    classes.locator("input").fill("kind-007")
    page.pdf(path=(pdf := tmp_path / "report.pdf"), format="A4")
    text = subprocess.check_output(["pdftotext", "-layout", pdf, "-"], text=True)
    lines = {" ".join(line.split()) for line in text.splitlines()}
    assert len(expected) == 101
    sheets = [
        sheet
        for sheet in text.split("\f")
        if set(expected) & {" ".join(x.split()) for x in sheet.splitlines()}
    ]
    assert len(sheets) > 1
    assert all("Excluded" in sheet for sheet in sheets)
    assert [row for row in expected if row not in lines] == []
    assert classes.locator("tbody tr").count() == 1

    boxes = subprocess.check_output(["pdftotext", "-bbox", pdf, "-"], text=True)
    number, (left, top) = next(
        (str(number), map(float, found.groups()))
        for number, sheet in enumerate(boxes.split("<page"))
        if (found := re.search(r'xMin="([\d.]+)" yMin="([\d.]+)"[^>]*>median,<', sheet))
    )
    pages = ["-f", number, "-l", number, "-r", "72", "-singlefile", "-png"]
    subprocess.run(["pdftoppm", *pages, pdf, tmp_path / "sheet"], check=True)
    with Image.open(tmp_path / "sheet.png") as sheet:
        swatch = np.array(sheet.crop((left - 14, top, left, top + 12)).convert("RGB"))
    assert (np.abs(swatch - BLUE).max(2) < 8).sum() > 20


def test_a_phone_shows_readable_text_and_answers_a_tap(visit, written):
    page = visit(written, **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    sizes = page.locator(".plot text").evaluate_all(
        """texts => texts.map(text => parseFloat(getComputedStyle(text).fontSize)
            * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b))"""
    )
    assert len(sizes) > 100
    assert min(sizes) > 11.5

    classes = page.card("photos", "Classes")
    classes.locator(".scroll").evaluate("frame => frame.scrollLeft = 1e4")
    name, *_, last = (
        cell.bounding_box() for cell in classes.locator("tbody tr").first.locator("td").all()
    )
    assert 0 < name["x"] < name["x"] + name["width"] < last["x"] < last["x"] + last["width"] < 390

    histogram = page.card("photos", "Leading direction")
    histogram.locator(".marks rect").last.tap(force=True)
    assert re.fullmatch(r"1 from [\d.]+ to 0\.6000", histogram.locator(".readout").inner_text())
    diagram = page.card("sweep", "Phase diagram: tanh")
    diagram.locator(".marks rect").last.tap(force=True)
    assert diagram.locator(".readout").inner_text().startswith("width 64, variance 4.000: exp")


def test_a_ring_and_its_row_lead_to_each_other(visit, written, hill):
    page = visit(written, **PHONE)
    worst, view = (
        page.card("scan", "Worst-fitted points"),
        page.card("scan", "The cloud and its atlas"),
    )
    worst.get_by_role("button", name="Show point 1", exact=True).tap()
    page.settle()
    assert view.locator(".chosen").inner_text().startswith(f"1: row {hill[1]['error'].argmax()} of")
    x, y = view.locator("canvas").evaluate(
        """canvas => {
            const { data, width } = canvas.getContext("2d").getImageData(0, 0, 390, 360);
            const yellow = [...new Uint32Array(data.buffer).entries()]
                .filter(([, pixel]) => pixel === 0xff4de1ff).map(([at]) => at);
            return [yellow.map(at => at % width), yellow.map(at => Math.floor(at / width))]
                .map(places => (Math.min(...places) + Math.max(...places)) / 2);
        }"""
    )
    view.get_by_text("Reset view").tap()
    assert worst.locator("[aria-pressed=true]").count() == 0
    view.locator("canvas").tap(position={"x": x, "y": y})
    assert worst.locator("[aria-pressed=true]").inner_text() == "1"


def test_the_keyboard_reaches_every_chart_and_its_values(visit, written):
    page = visit(written)
    assert page.locator(".plot").count() > 15
    for _ in range(page.locator("a, button, input, select, summary, [tabindex], .scroll").count()):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.className") == "plot":
            page.keyboard.press("ArrowRight")
    assert all(page.locator(".chart .readout").all_text_contents())

    curve, seen = page.card("training", "Relative growth over training"), []
    for key in ("End", "ArrowLeft", "ArrowUp"):
        curve.locator(".plot").press(key)
        seen.append(curve.locator(".readout").inner_text().partition(":")[0])
    assert seen == ["all classes, epoch20.pt", "all classes, epoch5.pt", "p, epoch5.pt"]

    canvas, pictures = page.locator("#job-scan canvas"), []
    for key in ("0", "ArrowLeft", "+", "0"):
        canvas.press(key)
        page.settle()
        pictures.append(canvas.evaluate("canvas => canvas.toDataURL()"))
    assert len(set(pictures)) == 3
    assert pictures[0] == pictures[-1]


def test_the_focus_stays_on_the_screen_and_a_far_point_comes_into_view(visit, written):
    page = visit(written)
    seen = """() => {
        const { top, bottom } = document.activeElement.getBoundingClientRect();
        return document.activeElement !== document.body && top >= 0 && bottom <= innerHeight + 1;
    }"""
    classes = page.card("photos", "Classes")
    for button in ("Show all", "Show fewer"):
        classes.get_by_text(button).press("Enter")
        assert page.evaluate(seen), button
    classes.locator("input").fill("KIND 007")
    assert [row[0] for row in cells(classes)] == ["kind-007"]

    page.card("strays", "Worst-fitted points").get_by_label("Show point 1", exact=True).press(
        "Enter"
    )
    page.settle()
    assert page.evaluate(seen)
    for key in ("Shift", "+", "+", "ArrowUp"):
        page.keyboard.press(key)
        page.settle()
        picture = np.array(Image.open(io.BytesIO(page.locator("#job-strays canvas").screenshot())))
        rows, columns = np.nonzero(np.abs(picture[..., :3] - (255, 225, 77)).max(2) < 16)
        assert 22 < np.ptp(rows) < 30  # the chosen ring, which is yellow, is whole
        assert 22 < np.ptp(columns) < 30


def test_a_finger_tilts_the_view_and_a_ring_shows_on_a_pale_cell_in_the_dark(visit, written):
    page = visit(written, color_scheme="dark", **PHONE)
    canvas = page.locator("#job-scan canvas")
    canvas.scroll_into_view_if_needed()
    box, session = canvas.bounding_box(), page.context.new_cdp_session(page)
    scrolled, pictures = page.evaluate("scrollY"), set()
    for step in range(8):
        finger = [{"x": 200, "y": box["y"] + 100 + 20 * step}]
        kind = "touchMove" if step else "touchStart"
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": finger})
        page.settle()
        pictures.add(canvas.evaluate("canvas => canvas.toDataURL()"))
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert len(pictures) > 5
    assert page.evaluate("scrollY") == scrolled

    diagram = page.card("sweep", "Phase diagram: tanh")
    diagram.locator(".plot").press("Home")
    shades = np.array(Image.open(io.BytesIO(diagram.locator(".halo").screenshot())).convert("L"))
    assert shades.min() < 40 < 220 < shades.max()
