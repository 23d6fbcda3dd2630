import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orbitlib.readers.clouds import plan_cloud, read_cloud, read_piece

POINTS = np.random.default_rng(0).normal(size=(101, 4))


@pytest.mark.parametrize("dtype", ["<f8", ">f4", "f2", "i2"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_numpy_files_read_as_numpy_loads_them(tmp_path, small_pieces, dtype, order, save):
    points = np.array(POINTS * 100, dtype, order=order)
    save(tmp_path / "a", points)
    cloud = read_cloud(tmp_path)
    assert cloud.points.dtype == np.float64
    assert np.array_equal(cloud.points, points)


def test_an_npy_is_read_in_pieces_that_keep_row_numbers(tmp_path, small_pieces, accounts):
    points = POINTS.copy()
    points[[3, 77], 1] = np.nan, np.inf
    np.save(tmp_path / "a.npy", points)
    plan = plan_cloud(tmp_path / "a.npy")
    assert (len(plan.pieces), plan.rows) == (3, 101)
    rows, rejects = accounts(tmp_path / "a.npy")
    assert rejects == {3: "missing coordinate", 77: "infinite coordinate"}
    assert sorted([*rows, *rejects]) == list(range(101))


def test_wide_rows_make_short_pieces_and_chunks(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.uint8, (20_000, 2048)).flush()
    plan = plan_cloud(tmp_path / "a.npy")
    assert max(len(piece.span) for piece in plan.pieces) * 2048 * 8 <= 128 * 2**20
    assert next(read_piece(plan.pieces[0])).points.nbytes <= 32 * 2**20


def test_npy_columns_by_number_and_by_name(tmp_path):
    np.save(tmp_path / "a.npy", np.column_stack([np.arange(101), POINTS, np.arange(101) % 2]))
    cloud = read_cloud(tmp_path / "a.npy", label="5")
    assert np.array_equal(cloud.points, POINTS)
    assert cloud.labels[:3].tolist() == ["0", "1", "0"]
    np.save(tmp_path / "b.npy", np.rec.fromarrays([*POINTS.T, ["é"] * 101], names="z,y,x,w,k"))
    cloud = read_cloud(tmp_path / "b.npy", label="k")
    assert np.array_equal(cloud.points, POINTS[:, [2, 1, 0]])
    assert set(cloud.labels) == {"é"}


def test_the_arrays_of_an_npz_are_its_columns(tmp_path, refusal):
    path = tmp_path / "a.npz"
    np.savez(path, X=POINTS, y=np.arange(101) // 50, few=[1, 2], seed=3, meta=np.array([{}]))
    cloud = read_cloud(path, label="y")
    assert np.array_equal(cloud.points, POINTS)
    assert cloud.labels[[0, 50, 100]].tolist() == ["0", "1", "2"]
    assert "X has 101, few has 2" in refusal(path, label="few")
    assert "never loaded" in refusal(path, label="meta")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (POINTS.astype(object), "pickled"),
        (np.zeros((4, 5, 3)), "(4, 5, 3)"),
        (np.zeros((3, 70_000), np.uint8), "transpose"),
        (POINTS.astype(complex), "complex128"),
        (np.zeros((0, 3)), "no points"),
    ],
)
def test_an_array_that_is_no_cloud_is_refused(tmp_path, refusal, array, cause):
    np.save(tmp_path / "a.npy", array)
    assert cause in refusal(tmp_path / "a.npy")


def test_parquet_is_read_by_row_groups(tmp_path, small_pieces, accounts):
    table = pa.table(dict(zip("abcd", POINTS.T, strict=True)))
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=15)
    assert [len(piece.span) for piece in plan_cloud(tmp_path).pieces] == [30, 30, 30, 11]
    assert np.array_equal(read_cloud(tmp_path).points, POINTS)
    assert accounts(tmp_path) == (list(range(101)), {})


@pytest.mark.parametrize("kind", [pa.list_(pa.float32()), pa.large_list(pa.float64())])
def test_a_list_column_with_null_rows(tmp_path, accounts, kind):
    folder = tmp_path / "job=x" / "run_id=y"
    folder.mkdir(parents=True)
    parts = [[None, None], [], [None, [1, 2], [3, None], [], [5, 6, 7], [8, 9]]]
    for i, lists in enumerate(parts):
        table = {
            "path": pa.array([f"{i}/{row}.jpg" for row in range(len(lists))], pa.string()),
            "label": pa.array(["a", None] * (len(lists) // 2), pa.string()),
            "features": pa.array(lists, kind),
        }
        pq.write_table(pa.table(table), folder / f"part-{i}.parquet")
    (folder / "_SUCCESS").touch()
    cloud = read_cloud(folder, label="label", id="path")
    assert (cloud.points.tolist(), cloud.rejected) == ([[1, 2], [8, 9]], 6)
    assert (cloud.ids.tolist(), cloud.labels.tolist()) == (["2/1.jpg", "2/5.jpg"], [None, None])
    assert accounts(folder / "part-2.parquet")[1][4] == "list of 3 numbers, not 2"
    assert read_cloud(folder, label="job").labels.tolist() == ["x", "x"]


def test_list_columns_that_cannot_be_used(tmp_path, refusal):
    empty = pa.array([None], pa.list_(pa.float32()))
    pq.write_table(pa.table({"u": [[1, 2]], "v": empty}), tmp_path / "a.parquet")
    assert "several list columns: u, v" in refusal(tmp_path)
    assert '"v" is empty in every row' in refusal(tmp_path, columns=["v"])
    pq.write_table(pa.table({"u": [[1, 2, 3]]}), tmp_path / "b.parquet")
    assert "b.parquet: has 3 coordinates per row" in refusal(tmp_path, columns=["u"])


def test_parquet_from_pandas_and_polars(tmp_path):
    frame = pd.DataFrame(POINTS, columns=list("abcd"), index=np.arange(101) * 7 % 101)
    frame["k"] = pd.Categorical(["01", "02"] * 50 + [None])
    frame.rename_axis("key").to_parquet(tmp_path / "a.parquet")
    cloud = read_cloud(tmp_path / "a.parquet", label="k")
    assert np.array_equal(cloud.points, POINTS)
    assert cloud.labels[-3:].tolist() == ["01", "02", None]
    pl.DataFrame({"v": POINTS}).with_row_index().write_parquet(tmp_path / "b.parquet")
    assert np.array_equal(read_cloud(tmp_path / "b.parquet").points, POINTS)


def test_parquet_decimals_large_integers_and_partitions(tmp_path):
    table = pa.table(
        {"a": [decimal.Decimal("1.25")] * 2, "b": [2**60 + 1, None], "k": ["o/ak", "elm"]}
    )
    pq.write_to_dataset(table, tmp_path, partition_cols=["k"])
    cloud = read_cloud(tmp_path, columns="a,b", label="k", id="b")
    assert (cloud.points.tolist(), cloud.rejected) == ([[1.25, 2.0**60]], 1)
    assert (cloud.labels.tolist(), cloud.ids.tolist()) == (["o/ak"], [str(2**60 + 1)])
