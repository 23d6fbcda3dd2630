"""One small store, which the pipeline fills once for all these tests, and a browser to read it."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from flows.cli import main
from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.publishing import open_run
from orbitlib.store.summaries import summarise_images
from tests.manifold.cases import CORNER, terrain

LINK = """<a href="https://example.invalid">x</a><img src=x onerror="ran=1"></script><b>&lt; '$a`"""
FILLERS = [f"kind_{number:02}" for number in range(70)]
PILES = {(25, 75): 5, (70, 30): -3}
"""By their place in the second scan, the heights of two cones."""
NETWORK = """
from torch import nn

def build():
    layers = nn.Conv2d(3, 3, 1, bias=False), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(3, 3, bias=False))
"""
JOBS = """
out = "store"
model = "net.py:build"
image_size = 8
mean = 0
std = 1

[jobs.photos]
kind = "lyapunov"
images = "photos.csv"
weights = "net.safetensors"
classes = "classes.txt"
boundary = true

[jobs.site]
kind = "fit"
clouds = "site.parquet"
label = "side"
crs = "EPSG:32610"
charts = 4

[jobs.training]
kind = "lyapunov"
images = "numbered"
weights = "epoch-*.safetensors"
classes = "numbers.txt"

[jobs.spectra]
kind = "lyapunov"
images = "numbered"
weights = "epoch-?.safetensors"
top_k = 0
entropy = true

[jobs.gate]
kind = "lyapunov"
images = "numbered/007/0.png"
weights = "net.safetensors"
top_k = 0

[jobs.disc]
kind = "fit"
clouds = "disc.npy"
dim = 2
fields = "constant"
encoder = "linear"
max_steps = 5
starts = 1

[jobs.curves]
kind = "fit"
clouds = "curves.parquet"
label = "curve"
per_class = true
dim = 1
charts = 3

[jobs.bare]
kind = "fit"
clouds = "disc.npy"
tolerance = 0.0001
points = "none"

[jobs.sweep]
kind = "ensemble"
widths = [2, 48]
variances = [0.5, 4.0, 8.0]
depth = 40

[jobs.relu]
kind = "ensemble"
activation = "relu"
widths = [1]
variances = [2.0]
depth = 20
"""


def paint(file, seed, channel, darkest=90):
    """Noise with one bright channel. Under tanh, the darker an image, the more sensitive it is."""
    rng = np.random.default_rng(seed)
    pixels = darkest + rng.integers(30) + rng.integers(0, 40, (8, 8, 3))
    pixels[..., channel] += 60
    file.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.astype(np.uint8)).save(file)


def weigh(file, gain, head=(0, 1, 2)):
    first, last = gain * torch.eye(3)[..., None, None], 8 * torch.eye(3)[list(head)]
    save_file({"0.weight": first, "4.weight": last}, file)


def scan(file, seed, piles):
    points = terrain(2000, seed, noise=0.02)
    for place, height in piles.items():
        reach = np.hypot(*(points - CORNER)[:, :2].T - np.reshape(place, (2, 1)))
        points[:, 2] += height * np.maximum(1 - reach / 15, 0)
    sides = np.where(points[:, 0] < CORNER[0] + 50, "west", LINK)
    pd.DataFrame(points, columns=list("xyz")).assign(side=sides).to_parquet(file)


def write_photos(folder):
    """Returns each path's label. LINK is the most sensitive class, and half of green is red."""
    labels = {}
    for channel, label in enumerate(["red", "green", LINK]):
        for number in range(16):
            looks = 0 if label == "green" and number % 2 else channel
            path = f"photos/{channel}-{number}.png"
            paint(folder / path, [channel, number], looks, 10 if label == LINK else 90)
            labels[path] = label
    for number, label in enumerate(FILLERS):
        paint(folder / f"photos/{label}.png", number, 0)
        labels[f"photos/{label}.png"] = label
    return labels


def change_photos(folder, labels):
    """One change of each kind."""
    paint(folder / "photos/new.png", 100, 0)
    labels["photos/new.png"] = "red"
    del labels["photos/kind_69.png"]
    (folder / "photos/0-0.png").write_bytes(b"no picture")
    paint(folder / "photos/0-1.png", 101, 0)
    labels["photos/0-2.png"] = "kind_00"
    (folder / "photos/0-3.png").rename(folder / "photos/moved.png")
    labels["photos/moved.png"] = labels.pop("photos/0-3.png")


def write_other_inputs(folder):
    names = ["007", "1-2", "2020"]
    (folder / "numbers.txt").write_text("\n".join(names))
    for number in range(24):
        paint(folder / f"numbered/{names[number % 3]}/{number}.png", number, number % 3)
    weigh(folder / "epoch-1.safetensors", 0.5)
    weigh(folder / "epoch-5.safetensors", 2)
    weigh(folder / "epoch-20.safetensors", 1, head=(1, 0, 2))
    rng = np.random.default_rng(0)
    flat = rng.uniform(-1, 1, (800, 2))
    disc = np.column_stack([flat, rng.normal(0, 0.01, 800)])[np.hypot(*flat.T) < 1]
    np.save(folder / "disc.npy", disc + np.array([6e5, 4e6, 100]))
    angle, radius = rng.uniform(0, 6, 403), np.repeat([1, 2, 3], [200, 200, 3])
    circles = radius * np.array([np.cos(angle), np.sin(angle)])
    curves = circles.T @ np.linalg.qr(rng.normal(size=(5, 2)))[0].T + rng.normal(0, 0.01, (403, 5))
    frame = pd.DataFrame(curves, columns=list("abcde"))
    frame.assign(curve=np.array(["small", LINK, "rare"])[radius - 1]).to_parquet(
        folder / "curves.parquet"
    )


@pytest.fixture(scope="session")
def store(cluster, tmp_path_factory):
    """Three nights. The second has new weights and a new scan, and the third other photos."""
    folder = tmp_path_factory.mktemp("nights")
    (folder / "net.py").write_text(NETWORK)
    (folder / "jobs.toml").write_text(JOBS)
    (folder / "classes.txt").write_text(f"red\ngreen\n{LINK}")
    labels = write_photos(folder)
    write_other_inputs(folder)

    def night(*jobs):
        table = pd.DataFrame(labels.items(), columns=["path", "label"])
        table.to_csv(folder / "photos.csv", index=False)
        assert main(["run", str(folder / "jobs.toml"), *(f"--job={job}" for job in jobs)]) == 0

    weigh(folder / "net.safetensors", 2)
    scan(folder / "site.parquet", 0, {})
    night()
    weigh(folder / "net.safetensors", 1)
    scan(folder / "site.parquet", 1, PILES)
    night("photos", "site")
    change_photos(folder, labels)
    night("photos")
    return folder / "store"


@pytest.fixture
def copy(store, tmp_path):
    """For a test that changes the store."""
    return Path(shutil.copytree(store, tmp_path / "store"))


def write_images(folder, count, classes, blocks):
    """A store of made-up numbers, of any size, without the pipeline."""
    rng = np.random.default_rng(0)
    numbers = ("exponent", "perturbation_exponent", "relative_log_growth", "margin", "entropy")
    rows = {name: rng.random(count) for name in numbers}
    rows |= {"path": np.arange(count), "label": np.arange(count) % classes}
    rows |= {"depth": np.full(count, 9), "converged": np.ones(count, bool)}
    for name in ("layer_growth", "layer_noise_growth"):
        rows[name] = list(rng.random((count, len(blocks))))
    rows["density"] = [[{"ln_sigma": x, "count": 1.5}] for x in rng.normal(size=count)]
    with open_run(Store(Location.of(folder)), "made", "lyapunov") as draft:
        draft.write("lyapunov", pa.table(rows))
        draft.write("lyapunov_classes", summarise_images(draft.parts("lyapunov")))
        draft.publish(settings="{}", rows=count, blocks=blocks)
    return folder


class Report:
    """What `orbit report` writes of a store."""

    def __init__(self, store, job=None):
        self.file = store.parent / f"{job or 'report'}.html"
        words = ["report", str(store), "--output", str(self.file)]
        assert main(words + (["--job", job] if job else [])) == 0
        self.text, _, rest = self.file.read_text("utf-8").partition('id="data">')
        self.cards = json.loads(rest.partition("</script>")[0])
        self.headlines = re.findall(r'"headline">(.*?)<', self.text)

    def titles(self, job):
        return [card["title"] for card in self.cards[job]]

    def block(self, job, title, kind):
        card = next(card for card in self.cards[job] if card["title"] == title)
        return next(block[kind] for block in card["blocks"] if kind in block)

    def table(self, job, title):
        table = self.block(job, title, "table")
        return pd.DataFrame(table["rows"], columns=table["titles"])

    def traces(self, job, title):
        return {trace["name"]: trace for trace in self.block(job, title, "chart")["data"]}


@pytest.fixture(scope="session")
def report(store):
    return Report(store)


@pytest.fixture(scope="session")
def stored(store):
    """A table of one of a job's runs, by default the last, as pandas reads it."""

    def read(table, job, run=-1):
        return pd.read_parquet(sorted((store / table / f"job={job}").iterdir())[run])

    return read


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    flags = ["--disable-gpu", "--enable-unsafe-swiftshader"]  # WebGL, on the processor
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=flags)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a report offline. Whatever a test then does must cause no error and no request."""
    pages, errors, requests = {}, [], []

    def visit(file, **options):
        page = browser.new_page(offline=True, **options)
        page.set_default_timeout(180_000)  # only to end a hang: WebGL is slow on a busy processor
        pages[page] = file.as_uri()
        page.on("console", lambda said: said.type == "error" and errors.append(said.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())

        def card(job, title):
            """Scrolled into view, once its chart is drawn."""
            heading = page.get_by_role("heading", name=title, exact=True)
            found = page.locator(f"#job-{job} .card", has=heading)
            found.scroll_into_view_if_needed()
            if found.locator(".plot").count():
                found.locator(".main-svg").first.wait_for()
            return found

        page.card = card
        return page

    yield visit
    for page in pages:
        page.close()
    assert errors == []
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [*pages.values()]
