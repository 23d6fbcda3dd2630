"""What reading costs on a bucket, and how far it runs ahead."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.bucket import served
from orbitlib.readers.images.archives import list_archive, parquet
from orbitlib.readers.images.fetching import fetch_shards, read_entries
from orbitlib.readers.images.listing import list_images
from orbitlib.readers.prefetch import prefetched
from tests.pictures import write_folders, write_tar

PAIRS = [("ab"[n % 2], np.random.default_rng(n).bytes(20_000)) for n in range(600)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucket")
    write_tar(folder / "one.tar", PAIRS)
    write_folders(folder / "files", PAIRS[:50])
    table = pa.table({"image": [{"bytes": c} for _, c in PAIRS], "label": [x for x, _ in PAIRS]})
    for rows in (3, 100, 600):
        pq.write_table(table, folder / f"{rows}.parquet", row_group_size=rows)
    return folder


@pytest.fixture(scope="module")
def counted(folder):
    with served(folder) as bucket:
        yield bucket


@pytest.mark.parametrize(
    ("name", "shard", "times"),
    [("one.tar", 50, 2), ("3.parquet", 60, 2), ("100.parquet", 100, 1), ("600.parquet", 600, 1)],
)
def test_an_archive_is_read_in_long_ranges(folder, counted, name, shard, times):
    counted.traffic()
    entries = list_archive(*list_images(counted.uri(name)).archives).entries
    shards = [entries[start : start + shard] for start in range(0, 600, shard)]
    fetched = list(fetch_shards(shards, 8, 2**20))
    requests, sent = counted.traffic()
    assert [(each.entry.label, each.content) for each in fetched] == PAIRS
    assert [each.entry for each in fetched if each.ends_shard] == [part[-1] for part in shards]
    assert requests <= 25
    assert sent <= (times + 0.05) * (folder / name).stat().st_size


def test_loose_files_come_in_order_and_a_missing_one_is_told_apart(counted):
    entries = list_images(counted.uri("files")).entries
    contents = [each.content for each in fetch_shards([entries], 8, 2**20)]
    assert contents == [content for _, content in PAIRS[:50:2] + PAIRS[1:50:2]]
    gone = entries[0]._replace(file=entries[0].file.parent / "gone.png")
    assert isinstance(next(fetch_shards([[gone]], 1, 1)).content, FileNotFoundError)


def test_a_row_group_too_large_to_hold_is_streamed(folder, monkeypatch):
    monkeypatch.setattr(parquet, "_STREAMED_BYTES", 1000)
    monkeypatch.setattr(parquet, "RANGE_BYTES", 250)
    entries = list_archive(*list_images(folder / "100.parquet").archives).entries[5::70]
    assert list(read_entries(entries)) == [content for _, content in PAIRS[5::70]]


def test_reading_ahead_stops_at_its_budget_and_raises_in_turn():
    taken, is_full = [], threading.Event()

    def weights():
        for weight in (3, 4, 4, 4, 5):
            taken.append(weight)
            if len(taken) == 4:
                is_full.set()
            yield weight
        raise OSError("the storage hiccuped")

    ahead = prefetched(weights(), 10, lambda weight: weight)
    assert next(ahead) == 3
    assert is_full.wait(60)
    threading.Event().wait(0.05)
    assert taken == [3, 4, 4, 4]
    assert [next(ahead) for _ in range(4)] == [4, 4, 4, 5]
    with pytest.raises(OSError, match="hiccuped"):
        next(ahead)
