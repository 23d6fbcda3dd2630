"""Stores as the pipeline writes them, from rows that the tests choose."""

import hashlib
import json
import re
import shutil
import warnings
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from orbitlib.files.columns import list_column
from orbitlib.files.locations import Location
from orbitlib.report import write_report
from orbitlib.store.layout import Store
from orbitlib.store.parts import list_parts
from orbitlib.store.publishing import open_run
from orbitlib.store.schemas import table_of
from orbitlib.store.summaries import summarise_fits, summarise_images, summarise_points


class Lab:
    def __init__(self, folder):
        self.folder, self.store = folder, Store(Location.of(folder / "store"))
        self.output = folder / "report.html"

    @staticmethod
    def images(labels, each=8, seed=0, first=0, step=0.1):
        """Rows of a network of depth 10, in which sensitive images have small margins.

        Each class's growth is `step` above that of the class before.
        """
        rng = np.random.default_rng(seed)
        rows = []
        for index, label in enumerate(labels):
            for number in range(first, first + each):
                growth = rng.normal(4 + step * index, 0.2)
                rows.append(
                    {
                        "path": f"{index}/{number}.png",
                        "sha256": f"{index}-{number}",
                        "label": label,
                        "depth": 10,
                        "converged": True,
                        "exponent": growth / 10,
                        "relative_log_growth": growth,
                        "perturbation_exponent": rng.normal(0.01, 0.01),
                        "layer_growth": [growth / 4, growth / 2, growth],
                        "margin": round(np.exp(4 - growth + rng.normal(0, 0.3)), 1),
                    }
                )
        return rows

    def photograph(self, rows, colour=(200, 30, 30)):
        for row in rows:
            file = self.folder / "images" / row["path"]
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (400, 200), colour).save(file)
            row["sha256"] = hashlib.sha256(file.read_bytes()).hexdigest()
            colour = (colour[0], colour[1], (colour[2] + 1) % 256)
        return str(self.folder / "images")

    def lyapunov(self, rows, job="photos", rejects=(), keep=None, reused=0, **settings):
        with open_run(self.store, job, "lyapunov", keep) as draft:
            draft.write("lyapunov", table_of("lyapunov", rows))
            draft.write("lyapunov_classes", summarise_images(list_parts(draft.pending("lyapunov"))))
            draft.write("rejects", table_of("rejects", rejects))
            return draft.publish(
                settings=json.dumps(settings), rows=len(rows), rejected=len(rejects), reused=reused
            )

    def series(self, checkpoints, job="training", rejects=()):
        """`checkpoints` maps each step to its rows."""
        names = [{"name": f"epoch{step}.pt", "step": step} for step in checkpoints]
        rows, rejected = (
            [
                row | {"checkpoint": each["name"]} | ({"step": each["step"]} if is_row else {})
                for each in names
                for row in (checkpoints[each["step"]] if is_row else rejects)
            ]
            for is_row in (True, False)
        )
        return self.lyapunov(rows, job, rejected, checkpoints=names)

    def fit(
        self,
        clouds,
        job="scan",
        model=None,
        keep="all",
        parts=1,
        settings=None,
        tables=(),
        **columns,
    ):
        """`clouds` maps each fit's label to the columns of its points."""
        with open_run(self.store, job, "fit") as draft:
            for name, rows in dict(tables).items():
                draft.write(name, table_of(name, rows))
            for index, (label, cloud) in enumerate(clouds.items()):
                count = len(cloud["error"])
                points = {
                    "fit_id": [str(index)] * count,
                    "source": ["cloud.csv"] * count,
                    "row": np.arange(count),
                    "label": pa.array([label] * count, pa.string()),
                    "split": np.where(np.arange(count) % 4, "train", "test"),
                    "pca_error": np.full(count, 0.5),
                } | {
                    name: list_column(values) if np.ndim(values) == 2 else values
                    for name, values in cloud.items()
                    if np.ndim(values) == 1 or keep == "all"
                }
                for rows in np.array_split(np.arange(count), parts):
                    draft.write("points", pa.table(points).take(rows))
            written = list_parts(draft.pending("points"))
            measured = summarise_fits(written)
            draft.write("point_classes", summarise_points(written, 1))
            if keep == "none":
                draft.pending("points").remove()
            if model:
                model.save(draft.pending("models") / "fit.safetensors")
            shared = {
                "status": "fitted",
                "dim": 2,
                "radius": 1.0,
                "history": [{"step": s, "train": 1 / s, "validation": 2 / s} for s in (1, 2, 9)],
                "model_path": model and f"models/{job}/{draft.run_id}/fit.safetensors",
            } | columns
            fits = [
                measured.get(str(index), {}) | shared | {"label": label}
                for index, label in enumerate(clouds)
            ]
            draft.write("fits", table_of("fits", fits))
            count = sum(fit["points"] for fit in measured.values())
            return draft.publish(settings=json.dumps(settings or {}), rows=count)

    def ensemble(self, cells, job="sweep"):
        with open_run(self.store, job, "ensemble") as draft:
            draft.write("ensemble", table_of("ensemble", cells))
            return draft.publish(settings='{"networks": 8}', rows=len(cells))

    def report(self, job=None):
        """Write the page, and return the data in it by job."""
        write_report(self.store, Location.of(self.output), job)
        data = re.search(r'id="data">(.*?)</script>', self.output.read_text("utf-8"))[1]
        return {entry["job"]: entry for entry in json.loads(data)}

    def answer(self, question, job=None):
        """The one finding whose question has these words."""
        (entry,) = self.report(job).values()
        (finding,) = (f for f in entry["findings"] if question in f["question"])
        return SimpleNamespace(**finding)


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("lab"))


@pytest.fixture(scope="session")
def disc():
    """A fitted model of a flat disc at survey coordinates, and the columns of its points."""
    from orbitlib.manifold import OrbitManifold, PcaFallbackWarning

    rng = np.random.default_rng(0)
    flat = rng.uniform(-1, 1, (1500, 2))
    flat = flat[np.hypot(*flat.T) < 1]
    points = np.column_stack([flat, rng.normal(0, 0.01, len(flat))]) + np.array([6e5, 4e6, 100])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PcaFallbackWarning)
        model = OrbitManifold(2, fields="constant", encoder="linear", max_steps=5).fit(points)
    times, error = model.transform(points), model.reconstruction_error(points)
    return model, {"coordinates": points, "times": times, "error": error}


@pytest.fixture(scope="session")
def hill():
    """A fitted atlas of a hill at survey coordinates, and the columns of its points."""
    from orbitlib.manifold import OrbitAtlas

    rng = np.random.default_rng(0)
    flat = rng.uniform(-1, 1, (2000, 2))
    height = 0.5 * np.exp(-3 * np.square(flat).sum(1)) + rng.normal(0, 0.002, len(flat))
    points = np.column_stack([flat, height]) + np.array([6e5, 4e6, 100])
    model = OrbitAtlas(charts=6).fit(points)
    found = model.project(points)
    columns = {"coordinates": points, "times": found.times, "error": found.errors}
    return model, columns | {"chart": found.charts, "signed_error": found.signed_errors}


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """Opens a report. Whatever a test then does must cause no console message and no request."""
    pages, messages, requests = {}, [], []

    def visit(file, **options):
        page = browser.new_page(**options)
        pages[page] = file.as_uri()
        page.on("console", lambda message: messages.append(message.text))
        page.on("pageerror", lambda error: messages.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(file.as_uri())
        page.settle = lambda: page.evaluate(
            "new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))"
        )
        page.card = lambda job, title: page.locator(
            f"#job-{job} .card", has=page.get_by_role("heading", name=title, exact=True)
        )
        page.settle()
        return page

    yield visit
    for page in pages:
        page.close()
    assert messages == []
    assert [url for url in requests if not url.startswith("data:")] == list(pages.values())
