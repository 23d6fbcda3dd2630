"""Vectors in text, in structs and in sparse matrices, as their libraries write them."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import sparse

from orbitlib.readers.clouds import read_cloud

VECTORS = np.random.default_rng(0).normal(0.5, 1, (300, 12)).round(4).clip(0)
SCORES = {"tokens": np.arange(300) * 7 % 90, "score": np.arange(300) % 11 / 13}
SPELLINGS = {
    "json": lambda v: json.dumps(v.tolist()),
    "numpy, over several lines": str,
    "repr": lambda v: repr(v.astype("f4")),
    "list of scalars": lambda v: str(list(v)),
    "tuple": lambda v: str(tuple(v.tolist())),
    "batch of one": lambda v: str([v.tolist()]),
    "torch": lambda v: f"tensor({v.tolist()}, device='cuda:0')",
    "postgres": lambda v: "{" + ",".join(map(str, v)) + "}",
    "spaces": lambda v: " ".join(map(str, v)),
    "commas": lambda v: ",".join(map(str, v)),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("others", [SCORES, {"text": "it is 4, or 5"}])
def test_vectors_as_text(tmp_path, small_pieces, spelling, others):
    table = pd.DataFrame({**others, "embedding": list(map(SPELLINGS[spelling], VECTORS))})
    table.to_csv(tmp_path / "a.csv", index=False)
    table.to_csv(tmp_path / "a.tsv", sep="\t")
    table.iloc[:, ::-1].to_csv(tmp_path / "first.csv", index=False)
    table.to_parquet(tmp_path / "a.parquet")
    for file in tmp_path.iterdir():
        cloud = read_cloud(file)
        assert cloud.columns == ("embedding",)
        assert np.array_equal(cloud.points, VECTORS)


@pytest.mark.parametrize("start", ["", "embedding\n"])
@pytest.mark.parametrize("row", ["{}\n", '"{}"\n'])
def test_a_file_of_vectors_alone(write, start, row):
    file = write("a.txt", start + "".join(row.format(v) for v in VECTORS.tolist()))
    assert np.array_equal(read_cloud(file).points, VECTORS)


def test_odd_rows_are_rejects_and_printed_ellipses_are_refused(tmp_path, accounts, refusal):
    file = tmp_path / "a.csv"
    pd.DataFrame({**SCORES, "v": [None, [1, 2], "failed", *VECTORS[3:].tolist()]}).to_csv(file)
    missing = "missing coordinate"
    assert accounts(file)[1] == {0: missing, 1: "list of 2 numbers, not 12", 2: missing}
    pd.DataFrame({**SCORES, "v": list(np.tile(VECTORS, 100))}).to_csv(file)
    assert 'were cut short with "..."' in refusal(file)


def test_other_text_is_no_vector_and_a_short_one_is_a_question(tmp_path, refusal):
    file, numbers = tmp_path / "a.csv", pd.DataFrame(VECTORS).add_prefix("f")
    tags = [list(range(n % 5)) for n in range(300)]
    numbers.assign(phone="01 23 45 67 89", day="2020-01-02", tags=tags).to_csv(file)
    assert np.array_equal(read_cloud(file).points, VECTORS)
    numbers.assign(box="[1, 2, 3, 4]").to_csv(file)
    assert 'may be the vectors in column "box"' in refusal(file)
    assert read_cloud(file, "box,f0").points[0].tolist() == [1, 2, 3, 4, VECTORS[0, 0]]
    assert set(read_cloud(file, label="box").labels) == {"[1, 2, 3, 4]"}


def spark(vector):
    if vector[0] > 0.5:
        return {"type": 1, "size": None, "indices": None, "values": vector.tolist()}
    (places,) = vector.nonzero()
    return {"type": 0, "size": 12, "indices": places.tolist(), "values": vector[places].tolist()}


@pytest.mark.parametrize(
    "struct",
    [
        spark,
        lambda v: {f"f{n}": value for n, value in enumerate(v)},
        lambda v: {"model": "small", "tokens": 7, "output": {"values": v.tolist()}},
        lambda v: [v.tolist()],
    ],
)
def test_vectors_in_structs(tmp_path, small_pieces, struct):
    features = pa.array(rows := [None, *map(struct, VECTORS[1:])])
    if pa.types.is_struct(features.type):  # some releases of Arrow would sort the fields by name
        features = pa.array(rows, pa.struct(map(features.type.field, rows[1])))
    table = pa.table({**SCORES, "features": features})
    pq.write_table(table, tmp_path / "a.parquet")
    cloud = read_cloud(tmp_path / "a.parquet")
    assert (cloud.points.tolist(), cloud.rejected) == (VECTORS[1:].tolist(), 1)


def test_a_struct_of_two_vectors_is_refused_and_a_small_one_yields_to_a_list(tmp_path, refusal):
    file, lists = tmp_path / "a.parquet", VECTORS.tolist()
    pq.write_table(pa.table({**SCORES, "both": [{"a": v, "b": v} for v in lists]}), file)
    assert "several lists in a row" in refusal(file, late=True)
    pq.write_table(pa.table({"v": lists, "size": [{"width": 4, "height": 3}] * 300}), file)
    assert read_cloud(file).columns == ("v",)


@pytest.mark.parametrize("kind", ["csr_matrix", "csc_array", "coo_array", "bsr_matrix"])
def test_a_sparse_matrix(tmp_path, small_pieces, kind):
    sparse.save_npz(tmp_path / "a.npz", getattr(sparse, kind)(VECTORS))
    assert np.array_equal(read_cloud(tmp_path / "a.npz").points, VECTORS)


def test_a_sparse_matrix_that_is_too_wide_or_damaged(tmp_path, refusal):
    sparse.save_npz(file := tmp_path / "a.npz", sparse.csr_array((5, 2**20)))
    assert "sparse matrix of 1,048,576 columns" in refusal(file)
    np.savez(file, format="csr", shape=[1, 3], data=[1.0], indices=[10**6], indptr=[0, 1])
    assert "damaged" in refusal(file)
