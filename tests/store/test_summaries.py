import numpy as np
import pandas as pd
import pytest
from scipy import stats

from orbitlib.locations import Location
from orbitlib.store.parts import write_part
from orbitlib.store.schemas import table_of
from orbitlib.store.summaries import summarise_images, summarise_points


def parts_of(folder, table, rows):
    parts = [Location.of(folder / f"{n}.parquet") for n in range(3)]
    for n, part in enumerate(parts):
        write_part(part, table_of(table, rows[n::3]))
    return parts


@pytest.mark.parametrize("seed", range(3))
def test_image_classes_match_numpy_and_scipy(tmp_path, seed):
    random = np.random.default_rng(seed)
    values = {"007": random.normal(size=9), "7": random.normal(size=2), None: random.normal(size=5)}
    rows = [
        {"label": label, "exponent": x, "perturbation_exponent": 2 * x, "converged": True}
        for label, xs in (values | {"one": [0.5]}).items()
        for x in xs
    ]
    for label in ("007", "none"):
        for x, converged in ((9.0, False), (-np.inf, True), (np.nan, True)):
            rows.append({"label": label, "exponent": x, "converged": converged})
    table = summarise_images(parts_of(tmp_path, "lyapunov", rows))
    classes = {row.pop("label"): list(row.values()) for row in table.to_pylist()}
    assert list(classes) == ["007", "7", "none", "one", None]
    for label, x in values.items():
        interval = stats.ttest_1samp(x, 0).confidence_interval()
        truth = [
            len(x),
            3 * (label == "007"),
            x.mean(),
            x.var(ddof=1),
            min(x),
            np.median(x),
            max(x),
        ]
        assert classes[label] == pytest.approx([*truth, *interval, 2 * truth[2], 4 * truth[3]])
    assert classes["one"] == [1, 0, 0.5, None, 0.5, 0.5, 0.5, None, None, 1.0, None]
    assert classes["none"] == [0, 3, *[None] * 9]


def test_point_classes_match_pandas(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "label": random.choice(["a", "b"], 200),
            "split": random.choice(["train", "validation", "test"], 200),
            "error": random.exponential(size=200),
            "pca_error": random.exponential(size=200),
        }
    )
    table = summarise_points(parts_of(tmp_path, "points", frame.to_dict("records")), 200)
    for row, (label, group) in zip(table.to_pylist(), frame.groupby("label"), strict=True):
        held_out = group[group.split == "test"][["error", "pca_error"]].mean()
        spread = group.error.quantile([0.5, 0.95, 1])
        truth = [label, len(group), group.error.mean(), *spread, *held_out]
        assert list(row.values()) == pytest.approx(truth)
