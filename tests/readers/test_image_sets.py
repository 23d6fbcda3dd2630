from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orbitlib import InputError
from orbitlib.readers.images.archives import list_archive
from orbitlib.readers.images.entries import sample_across_classes
from orbitlib.readers.images.fetching import read_entries, read_stored_paths
from orbitlib.readers.images.listing import list_images
from tests.pictures import picture, samples, write_folders, write_parquet, write_tar


def labels_of(source):
    return {entry.path: entry.label for entry in list_images(source).entries}


def test_the_label_is_the_first_folder_and_hidden_entries_are_skipped(tmp_path):
    root = tmp_path / ".data"
    for name in ["a/deep/1.JPG", "007/2.png", "3.png", "a/._1.JPG", ".git/4.png", "__MACOSX/5.png"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(picture(0))
    assert labels_of(root) == {"a/deep/1.JPG": "a", "007/2.png": "007", "3.png": None}
    assert labels_of(root / "007") == labels_of(root / "007/2.png") == {"2.png": None}


def test_links_are_followed_but_not_in_circles(tmp_path):
    root = write_folders(tmp_path / "set", samples(2))
    (root / "cow").symlink_to(root / "ant")
    (root / "ant" / "up").symlink_to(root)
    (root / "bee" / "gone.png").symlink_to(tmp_path / "nothing")
    listing = list_images(root)
    assert [e.path for e in listing.entries] == ["ant/000.png", "bee/001.png", "cow/000.png"]
    assert {r.source for r in listing.rejects} == {"ant/up", "cow/up", "bee/gone.png"}


def test_a_root_of_splits_names_the_folder_to_use(tmp_path):
    write_folders(tmp_path, samples(3, ["val", "Train", "test"]))
    with pytest.raises(InputError, match=f"such as {tmp_path}/Train"):
        list_images(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        'path,label\nant/000.png,007\nbee/001.png,"é, ""x"""\n',
        '\ufeffLabel;Path\r\n007;ant\\000.png\r\n\r\n"é, ""x""";./bee/001.png\r\n;\r\n',
        'My images\n,path,label\n0,ant/000.png,007\n1,bee/001.png,"é, ""x"""',
    ],
)
def test_manifests_as_people_save_them(tmp_path, text):
    write_folders(tmp_path, samples(2))
    (tmp_path / "list.csv").write_text(text, "utf-8", newline="")
    assert labels_of(tmp_path / "list.csv") == {"ant/000.png": "007", "bee/001.png": 'é, "x"'}


def test_a_parquet_manifest_accounts_for_every_row(tmp_path):
    write_folders(tmp_path, samples(1))
    paths = ["ant/000.png", "gone.png", None, "ant/000.png"]
    pq.write_table(pa.table({"path": paths, "label": [1, 2, 3, 1]}), tmp_path / "list.parquet")
    listing = list_images(tmp_path / "list.parquet")
    assert [(entry.path, entry.label) for entry in listing.entries] == [("ant/000.png", "1")]
    kinds = [(reject.row, reject.reason.split(":")[0]) for reject in listing.rejects]
    assert kinds == [(1, "missing"), (2, "missing"), (3, "repeated")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"picture,label\na,b\n", 'no column "path"'),
        (b"path,breed\na,b\n", 'no column "label"'),
        (b"path,label\nant/000.png,a,b\n", "line 2: more cells"),
        (b"path,label\nant/000.png,a\nant/000.png,b\n", "labelled both"),
        (b"path,label\nant/000.png,caf\xe9\n", "not UTF-8"),
    ],
)
def test_an_ambiguous_manifest_is_refused_with_the_cause(tmp_path, content, words):
    write_folders(tmp_path, samples(1))
    (tmp_path / "list.csv").write_bytes(content)
    with pytest.raises(InputError, match=words):
        list_images(tmp_path / "list.csv")


@pytest.mark.parametrize(("write", "name"), [(write_tar, "a.tar"), (write_parquet, "a.parquet")])
def test_archives_are_read_in_place(tmp_path, write, name):
    pairs = samples(8)
    (archive,) = list_images(write(tmp_path / name, pairs)).archives
    entries = list_archive(archive).entries
    assert list(zip((e.label for e in entries), read_entries(entries), strict=True)) == pairs
    assert list(read_entries(entries[2::5])) == [pairs[2][1], pairs[7][1]]
    found = read_stored_paths(str(tmp_path), [entries[4].path, "gone.png"])
    assert found == {entries[4].path: pairs[4][1]}


def test_a_cut_tar_keeps_its_whole_images_and_says_so(tmp_path):
    file = write_tar(tmp_path / "a.tar", samples(8))
    file.write_bytes(file.read_bytes()[: 3 * 2560])
    listing = list_archive(list_images(file).archives[0])
    assert len(listing.entries) == 3
    assert "truncated" in listing.rejects[0].reason


def test_a_range_of_shards_must_be_complete(tmp_path):
    for number in (0, 1, 3):
        write_tar(tmp_path / f"s-{number:02d}.tar", samples(1))
    assert len(list_images(tmp_path / "s-{00..01}.tar").archives) == 2
    assert len(list_images(tmp_path / "s-*.tar").archives) == 3
    with pytest.raises(InputError, match=r"s-02\.tar"):
        list_images(tmp_path / "s-{00..03}.tar")


def test_a_limit_samples_across_classes_by_its_seed(tmp_path):
    entries = list_images(write_folders(tmp_path, samples(60, "aaaabc"))).entries
    sample = sample_across_classes(entries, 9, seed=0)
    assert Counter(entry.label for entry in sample) == {"a": 3, "b": 3, "c": 3}
    assert sample == sample_across_classes(entries, 9, seed=0)
    assert sample != sample_across_classes(entries, 9, seed=1)
