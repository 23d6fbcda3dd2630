"""Labels of tars, image Parquet and manifests, as a job's index holds them."""

import io
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orbitlib import InputError
from orbitlib.readers.images.archives import list_archive
from orbitlib.readers.images.fetching import read_entries
from orbitlib.readers.images.listing import list_images


def tar(*members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


def images(*names):
    return [(name, b"%d" % number) for number, name in enumerate(names)]


CELLS = [{"bytes": b"0", "path": None}, {"bytes": b"1", "path": "ignored.png"}]
SETS = {
    "dots in a sample's name": (
        {
            "a.tar": tar(
                ("v1.0/i.01.jpg", b"0"),
                ("v1.0/i.01.cls", b"3"),
                ("v1.0/i.02.cls", b"5"),
                ("v1.0/i.02.jpg", b"1"),
            )
        },
        ["3", "5"],
    ),
    "two views of a sample": (
        {"a.tar": tar(*images("s.left.jpg", "s.right.jpg"), ("s.json", b'{"label": "cat"}'))},
        ["cat", "cat"],
    ),
    "a repeated name": (
        {"a.tar": tar(("i.jpg", b"0"), ("i.cls", b"3"), ("i.jpg", b"1"), ("i.cls", b"8"))},
        ["3", "8"],
    ),
    "top folders": (
        {"a.tar": tar(*images("./v2/pets/cat/1.jpg", "./v2/pets/dog/x/2.jpg"))},
        ["cat", "dog"],
    ),
    "a tar of tars": (
        {"a.tar": tar(("n01.tar", tar(("a.JPEG", b"0"))), ("n02.tar", tar(("a.JPEG", b"1"))))},
        ["n01", "n02"],
    ),
    "a tar to a class": (
        {"n01.tar": tar(("a.jpg", b"0")), "n02.tar": tar(("b.jpg", b"1"))},
        ["n01", "n02"],
    ),
    "shards without labels": (
        {"train-00.tar": tar(("a.jpg", b"0")), "train-01.tar": tar(("b.jpg", b"1"))},
        [None, None],
    ),
    "Hive folders": (
        {
            f"label={n}/a.parquet": parquet(image=[c])
            for n, c in zip(["a%2Fb%20c", "d"], CELLS, strict=True)
        },
        ["a/b c", "d"],
    ),
    "cls": ({"a.parquet": parquet(image=CELLS, cls=[3, 5])}, ["3", "5"]),
    "several labels": ({"a.parquet": parquet(image=CELLS, labels=[[0, 2], []])}, ["0, 2", None]),
    "a mask": ({"a.parquet": parquet(label=CELLS[::-1], photo=CELLS)}, [None, None]),
}


def listed(source, label_column=None):
    """Each image's label, by its content."""
    listing = list_images(source, label_column)
    entries = [e for a in listing.archives for e in list_archive(a, label_column).entries]
    assert len({entry.path for entry in entries}) == len(entries)
    return dict(zip(read_entries(entries), (entry.label for entry in entries), strict=True))


def written(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("kind", SETS)
def test_each_image_gets_its_own_label(tmp_path, kind):
    files, labels = SETS[kind]
    assert listed(written(tmp_path, files)) == dict(zip([b"0", b"1"], labels, strict=True))


def test_rows_without_bytes_stand_for_files_and_a_flag_names_the_labels(tmp_path):
    cells = [{"bytes": b"0", "path": None}, {"bytes": None, "path": "pictures/1.png"}]
    written(
        tmp_path,
        {
            "a.parquet": parquet(image=cells, label=[1, 2], Breed=["pug", "tabby"]),
            "pictures/1.png": b"1",
        },
    )
    assert listed(tmp_path / "a.parquet", "breed") == {b"0": "pug", b"1": "tabby"}
    with pytest.raises(InputError, match="it has label, Breed"):
        listed(tmp_path / "a.parquet", "kind")


def test_a_manifest_trims_labels_and_rejects_impossible_paths(tmp_path):
    text = f'label,path\n" ant ",1.png\n# bee,2.png\nant,a\0b.png\nant,{"x" * 300}.png\n% c,3.png\n'
    written(tmp_path, {"list.csv": text.encode(), "1.png": b"1", "2.png": b"2", "3.png": b"3"})
    listing = list_images(tmp_path / "list.csv")
    assert [entry.label for entry in listing.entries] == ["ant", "# bee", "% c"]
    assert [(r.row, r.reason.partition(":")[0]) for r in listing.rejects] == [
        (2, "unreadable"),
        (3, "unreadable"),
    ]


def test_statistics_that_contradict_the_schema_are_a_reject_and_end_no_process(tmp_path):
    content = parquet(image=[b"0", b"1"])
    optional, required = b"\x25\x02\x18\x05image", b"\x25\x00\x18\x05image"  # in Thrift
    assert content.count(optional) == 1
    (tmp_path / "a.parquet").write_bytes(content.replace(optional, required))
    (archive,) = list_images(tmp_path).archives
    (reject,) = list_archive(archive).rejects
    assert reject.reason.startswith("corrupt or truncated")
