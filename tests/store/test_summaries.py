import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from orbitlib.files.locations import Location
from orbitlib.store import schemas
from orbitlib.store.parts import write_part
from orbitlib.store.schemas import table_of
from orbitlib.store.summaries import summarise_images, summarise_points


def parts_of(folder, table, rows):
    parts = [Location.of(folder / f"{n}.parquet") for n in range(3)]
    for n, part in enumerate(parts):
        write_part(part, table_of(table, rows[n::3]))
    return parts


@pytest.mark.parametrize("fault", ["400", "unanswered"])
def test_a_summary_outlives_a_storage_error_and_names_a_lasting_one(faulty_s3, fault):
    faults = iter(())
    with faulty_s3.door(lambda r: next(faults, None) if r.method == "GET" else None) as uri:
        part = Location.of(uri("part.parquet"))
        write_part(part, table_of("points", [{"error": 1.0}, {"error": 3.0}]))
        faults = iter([fault])
        assert summarise_points([part], 2)["mean_error"].to_pylist() == [2.0]
        faults = itertools.repeat("400")
        with pytest.raises(OSError, match="AWS Error"):
            summarise_points([part], 2)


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
        assert classes[label][:11] == pytest.approx([*truth, *interval, 2 * truth[2], 4 * truth[3]])
    assert classes["one"] == [1, 0, 0.5, None, 0.5, 0.5, 0.5, None, None, 1.0, *[None] * 8]
    assert classes["none"] == [0, 3, *[None] * 16]


@pytest.mark.parametrize(("count", "tolerance"), [(200, 1e-12), (3e7, 2e-7), (6e7, 0.1)])
def test_point_classes_match_pandas_as_closely_as_their_count_allows(tmp_path, count, tolerance):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "label": random.choice(["a", "b"], 200),
            "split": random.choice(["train", "validation", "test"], 200),
            "error": random.exponential(size=200),
            "pca_error": random.exponential(size=200),
            "covered": random.random(200) < 0.9,
        }
    )
    table = summarise_points(parts_of(tmp_path, "points", frame.to_dict("records")), count)
    for row, (label, group) in zip(table.to_pylist(), frame.groupby("label"), strict=True):
        held_out = group[group.split == "test"][["error", "pca_error"]].mean()
        tail = group[group.split == "test"].error.quantile(0.95)
        spread = group.error.quantile([0.5, 0.95, 1])
        truth = [len(group), group.error.mean(), *spread, *held_out, tail, sum(~group.covered)]
        assert (row.pop("label"), row.pop("intrinsic_dimension")) == (label, None)
        assert list(row.values()) == pytest.approx(truth, rel=tolerance)


def test_a_column_that_the_schema_lacks_is_an_error():
    with pytest.raises(ValueError, match="does not declare colour"):
        schemas.conform({"source": ["a"], "colour": ["red"]}, schemas.SCHEMAS["rejects"])
    with pytest.raises(ValueError, match="does not declare colour"):
        schemas.table_of("rejects", [{"source": "a"}, {"colour": "red"}])
