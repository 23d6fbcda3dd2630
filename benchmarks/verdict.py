"""How often `orbit compare --check` fails a night: by chance, and after a real loss.

    python -m benchmarks.verdict simulated   # each night draws its answers and distances anew
    python -m benchmarks.verdict digits      # each night trains a real network from another seed
    python -m benchmarks.verdict gate        # how much time --top-k 0 saves

A night has 500 images in 10 classes, of which the last 50 are new.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import itertools
import json
import tempfile
import time
import timeit
from collections import Counter
from collections.abc import Iterable
from functools import partial

import numpy as np
import pyarrow as pa

from flows.cli import main as orbit
from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.publishing import open_run

IMAGES, NEW = 500, 50


def checked(before: pa.Table, after: pa.Table) -> tuple[int, list[dict]]:
    """The exit status and the findings of `orbit compare --check` on two nights' rows."""
    with tempfile.TemporaryDirectory() as folder:
        for rows in (before, after):
            with open_run(Store(Location.of(folder)), "val", "lyapunov") as draft:
                draft.write("lyapunov", rows)
                draft.publish(settings="{}", rows=len(rows))
        with contextlib.redirect_stdout(io.StringIO()) as said:
            status = orbit(["compare", folder, "val@previous", "val", "--check", "--format=json"])
    return status, json.loads(said.getvalue())["findings"]


def rows_of(labels: np.ndarray, **columns: np.ndarray) -> pa.Table:
    shared = {"path": np.arange(len(labels)), "converged": np.ones(len(labels), bool)}
    return pa.table(shared | {"label": labels} | columns)


def simulated(seed: int, accuracy: float, loss: float = 0) -> tuple[pa.Table, pa.Table]:
    """Two models that err independently, which gives pairing the least to work with."""
    rng = np.random.default_rng(seed)
    growth, distance = rng.gamma(4, 0.1, IMAGES), rng.lognormal(-2, 0.8, IMAGES)
    before, after = (
        rows_of(
            np.arange(IMAGES) % 10,
            correct=rng.random(IMAGES) < own,
            relative_log_growth=growth + rng.normal(0, 0.1, IMAGES),
            boundary_distance=distance * rng.lognormal(0, 0.8, IMAGES),
        )
        for own in (accuracy, accuracy - loss)
    )
    return before[:-NEW], after


def trained(seed: int, loss: float = 0) -> pa.Table:
    """A perceptron's rows on held-out digits. Noise in its weights costs it `loss` in accuracy."""
    import torch
    from sklearn.datasets import load_digits
    from torch import nn

    import orbitlib

    digits, order = load_digits(), np.random.default_rng(0).permutation(1797)
    inputs, labels = (
        torch.tensor(digits.data[order] / 16).float(),
        torch.tensor(digits.target[order]),
    )
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
    adam = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        adam.zero_grad()
        nn.functional.cross_entropy(model(inputs[IMAGES:]), labels[IMAGES:]).backward()
        adam.step()

    def accuracy() -> float:
        return float((model(inputs[IMAGES:]).argmax(1) == labels[IMAGES:]).float().mean())

    aim = accuracy() - loss  # on the training digits, so that the held-out loss varies by chance
    while accuracy() > aim:
        model[0].weight.data += 0.01 * torch.randn(32, 64)
    found = orbitlib.lyapunov_exponents(model, inputs[:IMAGES], at="logits", depth=2, boundary=True)
    return rows_of(
        labels[:IMAGES].numpy(),
        correct=(found.predicted == labels[:IMAGES]).numpy(),
        relative_log_growth=found.relative_log_growth.numpy(),
        boundary_distance=found.boundary_distance.numpy(),
    )


def count(case: str, nights: Iterable[tuple[pa.Table, pa.Table]]) -> None:
    results = list(itertools.starmap(checked, nights))
    failed = sum(status == 3 for status, _ in results)
    news = Counter(f"{f['topic']} {f['level']}" for _, own in results for f in own)
    raised = ", ".join(f"{name} {n}" for name, n in sorted(news.items()) if "ok" not in name)
    print(f"{case}: --check fails {failed} of {len(results)} ({raised})", flush=True)


def time_gate() -> None:
    """ResNet-18's kernel with --boundary, on crops of scikit-learn's two photographs."""
    import torch
    from sklearn.datasets import load_sample_images

    import orbitlib
    from orbitlib.lyapunov.measure.evaluator import Evaluator
    from orbitlib.lyapunov.measure.options import Options
    from orbitlib.lyapunov.models.networks import as_network

    model = orbitlib.load_model("timm/resnet18.a1_in1k")
    crops = [p[:, x : x + 427] for p in load_sample_images().images for x in range(0, 200, 25)]
    images = [torch.tensor(crop).permute(2, 0, 1) / 255 for crop in crops]
    batch = orbitlib.prepare_images(images, model)
    for top_k in (1, 0):
        compute = partial(Evaluator(as_network(model), Options(top_k, boundary=True)), batch)
        seconds = min(timeit.repeat(compute, timer=time.process_time, number=1, repeat=3))
        print(f"--top-k {top_k}: {1000 * seconds / len(batch):.0f} ms of CPU an image")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("case", choices=["simulated", "digits", "gate"])
    if (case := parser.parse_args().case) == "gate":
        time_gate()
        return
    if case == "simulated":
        count("90% on both nights", (simulated(seed, 0.9) for seed in range(200)))
        for start in (0.9, 0.7):
            nights = (simulated(seed, start, 0.1) for seed in range(200, 300))
            count(f"From {start:.0%} to {start - 0.1:.0%}", nights)
        return
    sound = [trained(seed) for seed in range(201)]
    print(f"Mean accuracy: {np.mean([rows['correct'] for rows in sound]):.1%}")
    count("Another seed", ((old[:-NEW], new) for old, new in itertools.pairwise(sound)))
    worse = [trained(201 + seed, 0.1) for seed in range(100)]
    print(f"Mean accuracy: {np.mean([rows['correct'] for rows in worse]):.1%}")
    count("10 points worse", ((old[:-NEW], new) for old, new in zip(sound, worse, strict=False)))


if __name__ == "__main__":
    main()
