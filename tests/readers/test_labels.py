"""One tree of files gets the same labels as a folder, a tar, a zip and a manifest."""

import csv
import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orbitlib.readers.images.fetching import read_stored_paths
from tests.readers.trees import images, labels, laid_out, refusal, run_entries, tar, written, zipped

forms = pytest.mark.parametrize("form", ["folder", "tar", "zip"])
CLASSES = ["train", "boeing-737", "boeing-747", "007", "0", "café", "sea lion", "v1.0", "a,b", "NA"]


@pytest.mark.parametrize("seed", range(40))
def test_a_random_tree_has_the_same_labels_in_every_form(tmp_path, seed):
    draw = random.Random(seed)
    wrappers = draw.sample(["images", "data", "train", "CUB_200", "my set"], draw.randrange(4))
    classes = draw.sample(CLASSES, draw.randrange(2, 6))
    wanted, clutter = {}, {"README.txt": b"notes", ".git/a.png": b"", "__MACOSX/._a.png": b""}
    inside = draw.choice([[], ["2024"], ["images", "test"], ["left", "right"]])
    for number, label in enumerate(classes * 2 + draw.choices(classes, k=draw.randrange(12))):
        below = [*inside[number // len(classes) % 2 :][:1], *draw.choice([[], ["raw"]])]
        folder = "/".join([*wrappers, label, *below])
        name = f"{number}{draw.choice(['.jpg', '.PNG', '.left.jpeg'])}"
        wanted[f"{folder}/{name}"] = label
        if draw.random() < 0.3:
            clutter[f"{folder}/@eaDir/{name}/SYNOFILE_THUMB_S.jpg"] = b"thumbnail"
    if draw.random() < 0.3:
        wanted["/".join([*wrappers[: draw.randrange(4)], "cover.jpg"])] = None
    files = list((images(*wanted) | clutter).items())
    draw.shuffle(files)
    for form in ("folder", "tar", "zip"):
        assert labels(laid_out(tmp_path, form, dict(files))) == wanted, form
    shards = {f"shard-{n}.tar": tar(dict(files[n::3])) for n in range(3)}
    assert labels(written(tmp_path / "shards", shards)) == wanted

    text = io.StringIO()
    csv.writer(text).writerows([("file_name", "class"), *wanted.items()])
    manifest = written(tmp_path / "set", {"list.csv": text.getvalue().encode()}) / "list.csv"
    assert labels(manifest) == labels(manifest, "folders") == labels(tmp_path / "set") == wanted


@forms
@pytest.mark.parametrize(
    "wanted",
    [
        {"images/ash/1.jpg": "ash", "images/elm/2.jpg": "elm"},
        {"vehicles/bus/1.jpg": "bus", "vehicles/train/2.jpg": "train"},
        {"steam_train/1.jpg": "steam_train", "toy_train/2.jpg": "toy_train"},
        {"images/1.jpg": "images", "words/2.jpg": "words"},
        {"ash/train/1.jpg": "ash", "elm/val/2.jpg": "elm"},
        {"images/ash/1.jpg": "ash", "images/elm/2024/2.jpg": "elm", "cover.jpg": None},
        {"ash/2024/1.jpg": "ash", "ash/2025/2.jpg": "ash", "elm/2024/3.jpg": "elm"},
        {"a/x/1.jpg": "a", "a/y/2.jpg": "a", "b/v/3.jpg": "b", "b/w/4.jpg": "b", "c/5.jpg": "c"},
        {"train/ash/1.jpg": "ash", "train/ash/2.jpg": "ash"},
        {"images/1.jpg": None, "images/2.jpg": None},
        {"val2017/1.jpg": None},
    ],
)
def test_wrappers_are_passed_over_and_a_class_may_have_any_name(tmp_path, form, wanted):
    assert labels(laid_out(tmp_path, form, images(*wanted))) == wanted


@forms
@pytest.mark.parametrize(
    ("first", "others", "kind"),
    [
        ("train", ["val"], "splits"),
        ("v2/seg_train", ["v2/seg_test", "v2/seg_pred"], "splits"),
        ("images", ["segmentations"], "kinds of file"),
        ("part1", ["part2"], "parts"),
    ],
)
def test_folders_that_are_no_classes_name_one_to_give(tmp_path, form, first, others, kind):
    names = [f"{top}/{label}/1.jpg" for top in (first, *others) for label in ("ash", "elm")]
    source = laid_out(tmp_path, form, images(*names))
    assert f"holds {kind}" in refusal(source)
    assert f"such as {source / first};" in refusal(source)
    assert labels(source / first) == {names[0]: "ash", names[1]: "elm"}
    assert labels(source, "folders")[names[0]] == first.split("/")[-1]
    path = run_entries(source / first)[0][0].path
    assert read_stored_paths(str(source / first), [path]) == {path: names[0].encode()}


@pytest.mark.parametrize("form", ["folder", "tar", "zip", "shards"])
@pytest.mark.parametrize(
    "strays", [["docs/logo.png"], ["docs/img/logo.png"], [f"docs{n}/a.png" for n in range(30)]]
)
def test_a_stray_folder_cannot_relabel_a_set(tmp_path, form, strays):
    wanted = {"trees/ash/1.png": "ash", "trees/elm/2.png": "elm"}
    files = images(*wanted, *strays)
    if form == "shards":
        shards = {f"shard-{n}.tar": tar(dict(list(files.items())[n::2])) for n in range(2)}
        source = written(tmp_path, shards)
    else:
        source = laid_out(tmp_path, form, files)
        assert f"give {source / 'trees'};" in refusal(source)
        assert labels(source / "trees") == wanted
    assert "(ash, elm) may be the classes" in refusal(source)
    assert labels(source, "folders")["trees/ash/1.png"] == "trees"


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("stems", "are_classes"),
    [
        (["boeing-737", "boeing-747", "cessna"], True),
        (["boeing-737", "boeing-747"], True),
        (["airbus-320", "airbus-321", "glider"], True),
        (["bus", "train"], True),
        (["trees-000", "trees-010"], False),
        (["trees-11", "trees-12"], False),
        (["shard_7", "shard_19"], False),
        (["train", "val"], False),
    ],
)
def test_an_archive_is_a_class_unless_it_is_a_shard(tmp_path, nested, stems, are_classes):
    tars = {f"data/{stem}.tar": tar({"a.jpg": stem.encode()}) for stem in stems}
    source = laid_out(tmp_path, "tar" if nested else "folder", tars)
    assert labels(source) == {stem: stem if are_classes else None for stem in stems}


def test_the_splits_inside_a_class_archive_are_no_classes(tmp_path):
    files = {"ash.zip": zipped(images("train/1.jpg", "val/2.jpg")), "elm.tar": tar(images("3.jpg"))}
    wanted = {"train/1.jpg": "ash", "val/2.jpg": "ash", "3.jpg": "elm"}
    assert labels(written(tmp_path / "set", files)) == wanted


def parquet(**columns):
    pq.write_table(pa.table(columns), file := io.BytesIO())
    return file.getvalue()


FLAT = images("a.jpg", "b.jpg", "c.jpg")
TREES = {"a.jpg": "ash", "b.jpg": "elm", "c.jpg": "ash"}
RECORDS = [{"file_name": name, "label": label} for name, label in TREES.items()]


@forms
@pytest.mark.parametrize(
    "beside",
    [
        {"metadata.jsonl": "\n".join(map(json.dumps, RECORDS)).encode()},
        {"metadata.csv": b"file_name,text,label\na.jpg,,ash\n./b.jpg,,elm\nc,,ash\ngone,,oak\n"},
        {"metadata.parquet": parquet(file_name=list(TREES), label=list(TREES.values()))},
        {"a.cls": b"ash\n", "b.json": b'{"label": "elm"}', "c.label": b"ash"},
    ],
)
def test_labels_beside_the_images(tmp_path, form, beside):
    source = laid_out(tmp_path, form, {f"top/{k}": v for k, v in (FLAT | beside).items()})
    assert labels(source) == TREES
    assert set(labels(source, "folders").values()) == {"top"}


TABLE = {"metadata.csv": b"file_name,label\na.jpg,ash\nb.jpg,elm\nc.jpg,ash\n"}
NUMBERS = {"a.cls": b"0", "b.cls": b"1", "c.cls": b"0"}
FOLDERS = images("ash/a.jpg", "ash/c.jpg", "elm/b.jpg")


@forms
@pytest.mark.parametrize(
    ("files", "choices"),
    [
        (
            FLAT | TABLE | {"c.json": b'{"category": "reviewed"}'},
            {"tables": "ash elm ash", "sidecars": "- - reviewed"},
        ),
        (
            FLAT | TABLE | NUMBERS | {"c.cls": b"1"},
            {"tables": "ash elm ash", "sidecars": "0 1 1"},
        ),
        (
            FLAT | TABLE | {"a.cls": b"elm", "b.cls": b"ash", "c.cls": b"elm"},
            {"tables": "ash elm ash", "sidecars": "elm ash elm"},
        ),
        (
            FLAT | {"labels.csv": TABLE["metadata.csv"], "a.cls": b"oak"},
            {"tables:label": "ash elm ash", "sidecars": "oak - -"},
        ),
        (
            FLAT | {"a.cls": b"ash", "b.cls": b"elm", "b.json": b'{"label": "ash"}'},
            {"sidecars": "ash elm -"},
        ),
        (
            FOLDERS | {"ash/c.json": b'{"category": "reviewed"}'},
            {"folders": "ash elm ash", "sidecars": "- - reviewed"},
        ),
        (
            FOLDERS | {"metadata.csv": b"id,label\na,ash\nb,elm\nc,elm\n"},
            {"folders": "ash elm ash", "tables": "ash elm elm"},
        ),
    ],
)
def test_sources_that_disagree_name_the_choice(tmp_path, form, files, choices):
    source = laid_out(tmp_path, form, files)
    for choice, wanted in choices.items():
        assert f"--label-column {choice}" in refusal(source)
        found = sorted(labels(source, choice).items(), key=lambda pair: pair[0][-5:])
        assert [label or "-" for _, label in found] == wanted.split()


@forms
def test_a_named_column_is_held_against_the_key_of_that_name(tmp_path, form):
    files = images("a.jpg") | {"t.csv": b"id,tree\na,ash\n", "a.json": b'{"tree": "elm"}'}
    source = laid_out(tmp_path, form, files)
    assert "sidecars:tree or --label-column tables:tree" in refusal(source, "tree")
    assert labels(source, "tables:tree") == {"a.jpg": "ash"}
    assert labels(source, "sidecars:tree") == {"a.jpg": "elm"}


@forms
@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        (FLAT | TABLE | {"a.cls": b"ash"}, "ash elm ash"),
        (FLAT | TABLE | NUMBERS, "0 1 0"),
        ({f"ash/{name}": content for name, content in (FLAT | TABLE).items()}, "ash elm ash"),
        (FOLDERS | {"elm/b.cls": b"elm", "t.csv": b"id,label\na,0\nb,1\nc,0\n"}, "ash elm ash"),
        (FOLDERS | {"elm/b.cls": b"elm", "ash/a.cls": b"ash"}, "ash elm ash"),
        (FOLDERS | {"ash/a.cls": b"0", "elm/b.cls": b"1", "ash/c.cls": b"0"}, "0 1 0"),
        (
            images("x/1/a.jpg", "x/2/b.jpg", "y/c.jpg")
            | {"metadata.csv": b"id,label\na,ash\nb,elm\nc,ash\n"},
            "ash elm ash",
        ),
    ],
)
def test_sources_that_agree_and_folders_that_are_no_classes_are_read(tmp_path, form, files, wanted):
    found = sorted(labels(laid_out(tmp_path, form, files)).items(), key=lambda pair: pair[0][-5:])
    assert [label for _, label in found] == wanted.split()


@forms
def test_every_sidecar_and_every_table_is_read(tmp_path, form):
    notes = {f"{n:02}.json": b"{}" for n in range(40)} | {"07.json": b'{"label": "ash"}'}
    source = laid_out(tmp_path / "1", form, images(*(f"{n:02}.jpg" for n in range(40))) | notes)
    assert {name for name, label in labels(source).items() if label} == {"07.jpg"}
    wanted = {f"{n}/a.jpg": f"tree {n}" for n in range(40)}
    tables = {f"{n}/t.csv": b"id,tree\na,tree %d\n" % n for n in range(40)}
    assert labels(laid_out(tmp_path / "2", form, images(*wanted) | tables), "tree") == wanted


@forms
def test_a_set_without_labels_says_so_once_and_names_other_files(tmp_path, form, caplog):
    others = ["Annotations/a.xml", "imagelabels.mat", "labels/a.txt", "instances.json"]
    files = images("images/a.jpg", "images/b.jpg") | dict.fromkeys(others, b"<annotation>")
    assert set(labels(laid_out(tmp_path / "1", form, files)).values()) == {None}
    labels(laid_out(tmp_path / "2", form, files | {"images/a.cls": b"ash"}))
    labels(laid_out(tmp_path / "3", form, files | images("words/c.jpg")))
    (message,) = caplog.messages
    assert message.startswith("No labels were found")
    assert all(name in message for name in others)


@forms
def test_an_image_that_its_table_leaves_out_has_no_label(tmp_path, form):
    files = images("x/a.jpg", "y/b.jpg") | {"metadata.csv": b"file_name,label\nx/a.jpg,ash\n"}
    assert labels(laid_out(tmp_path, form, files)) == {"x/a.jpg": "ash", "y/b.jpg": None}


@forms
@pytest.mark.parametrize(
    ("name", "content", "column"),
    [
        ("labels.csv", b"id,label\na,ash\nb,elm\nc,ash\n", "label"),
        ("metadata.csv", b"file_name,tree\na.jpg,ash\nb.jpg,elm\nc.jpg,ash\n", "tree"),
        ("metadata.csv", b"image,class,target\na,ash,0\nb,elm,1\nc,ash,0\n", "class"),
        ("metadata.csv", b"file_name,label\nother.jpg,ash\n", None),
    ],
)
def test_a_table_that_may_hold_the_labels_is_named(tmp_path, form, name, content, column):
    source = laid_out(tmp_path, form, FLAT | {name: content})
    assert name in refusal(source)
    assert labels(source, "folders") == dict.fromkeys(FLAT)
    if column:
        assert labels(source, column) == TREES
        assert name in refusal(source, "misspelt")


@forms
def test_files_that_say_nothing_of_classes_are_passed_over(tmp_path, form):
    beside = {
        "metadata.csv": b"file_name,text\na.jpg,An ash\nb.jpg,An elm\nc.jpg,Its twin\n",
        "train.txt": b"a.jpg\nb.jpg\n",
        "losses.csv": b"id,label\n1,low\n2,high\n",
        "a.json": b'{"shapes": []}',
    }
    assert labels(laid_out(tmp_path, form, FLAT | beside)) == dict.fromkeys(FLAT)


@forms
def test_a_table_is_checked_against_the_folders(tmp_path, form):
    files = images("x/a.jpg", "x/b.jpg", "y/c.jpg")
    agreeing = laid_out(tmp_path / "1", form, files | {"t.csv": b"id,label\na,0\nb,0\nc,1\n"})
    assert list(labels(agreeing).values()) == ["x", "x", "y"]
    other = laid_out(tmp_path / "2", form, files | {"t.csv": b"id,label\na,0\nb,1\nc,1\n"})
    assert "t.csv" in refusal(other)


@forms
def test_a_split_takes_its_own_table_from_the_folder_above(tmp_path, form):
    files = images("train/1.jpg", "train/2.jpg", "test/1.jpg")
    source = laid_out(tmp_path, form, files | {"train.csv": b"id,label\n1,ash\n2,elm\n"})
    assert "train.csv" in refusal(source / "train")
    assert labels(source / "train", "label") == {"train/1.jpg": "ash", "train/2.jpg": "elm"}
    assert labels(source / "test") == {"test/1.jpg": None}


@forms
def test_a_misspelt_key_is_refused(tmp_path, form):
    source = laid_out(tmp_path, form, images("a.jpg") | {"a.json": b'{"tree": "ash"}'})
    assert labels(source, "tree") == {"a.jpg": "ash"}
    assert 'no key "trees"' in refusal(source, "trees")


def test_a_table_outside_an_archive_is_named(tmp_path):
    files = {"all.zip": zipped(FLAT), "metadata.csv": b"file_name,label\na.jpg,ash\n"}
    assert "metadata.csv labels the images of all.zip" in refusal(written(tmp_path / "set", files))


@pytest.mark.parametrize("folders", [["", ""], ["train_images/"] * 2, ["part_1/", "part_2/"]])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("train.csv", b"image_id,label\na.1,ash\n007,elm\ngone,oak\n"),
        ("train.tsv", b"id\tFile Name\tCategory\n1\ta.1.jpg\tash\n2\t007.png\telm\n3\tgone\toak\n"),
        ("a.jsonl", b'{"id":"a.1","cls":"ash"}\n{"id":"007","cls":"elm"}\n{"id":"gone"}\n'),
    ],
)
def test_a_manifest_may_leave_out_extensions_and_folders(tmp_path, folders, name, content):
    wanted = {f"{folders[0]}a.1.jpg": "ash", f"{folders[1]}007.png": "elm"}
    manifest = written(tmp_path, images(*wanted, "test/9.jpg") | {name: content}) / name
    assert labels(manifest) == wanted
    entries, (reject,) = run_entries(manifest)
    assert [entry.path for entry in entries] == list(wanted)
    assert (reject.row, reject.reason) == (2, "missing: no such file")


def test_an_id_that_fits_two_images_is_settled_by_the_split_or_refused(tmp_path):
    rows = dict.fromkeys(["train.csv", "all.csv"], b"id,label\n1,ash\n")
    written(tmp_path, images("train/1.jpg", "test/1.jpg") | rows)
    assert labels(tmp_path / "train.csv") == {"train/1.jpg": "ash"}
    assert "could be test/1.jpg or train/1.jpg" in refusal(tmp_path / "all.csv")


def test_a_missing_path_is_not_replaced_by_a_namesake(tmp_path):
    written(tmp_path, images("a.jpg", "masks/b.jpg") | {"t.csv": b"path\na.jpg\nb.jpg\nc\n"})
    assert labels(tmp_path / "t.csv") == {"a.jpg": None}


@pytest.mark.parametrize("suffix", [".tar", ".zip", ".parquet"])
def test_previews_never_displace_shards(tmp_path, suffix):
    files = images("preview-0.jpg", "preview-1.jpg", "preview-2.jpg")
    for shard, tree in enumerate(["ash", "elm"]):
        own = images(f"{shard}a.jpg", f"{shard}b.jpg")
        packed = own | {name.replace("jpg", "cls"): tree.encode() for name in own}
        files[f"part-{shard:03}{suffix}"] = {
            ".tar": tar(packed),
            ".zip": zipped(packed),
            ".parquet": parquet(image=list(own.values()), label=[tree] * 2),
        }[suffix]
    found = {k: v for k, v in labels(written(tmp_path / "set", files)).items() if v}
    assert found == {"0a.jpg": "ash", "0b.jpg": "ash", "1a.jpg": "elm", "1b.jpg": "elm"}


def test_the_download_beside_its_unpacked_images_is_not_read_too(tmp_path):
    files = images("ash/1.jpg", "elm/2.jpg")
    source = written(tmp_path / "set", files | {"all.zip": zipped(files | images("elm/3.jpg"))})
    assert labels(source) == {"ash/1.jpg": "ash", "elm/2.jpg": "elm"}
    assert [reject.source for reject in run_entries(source)[1]] == ["all.zip"]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("val/a 1.png 0\nval/b.png 12\n", ["0", "12"]),
        ("\ufeff# by Ann\r\na 1.png\tsea lion\r\n\r\nb.png\tant \r\n", ["sea lion", "ant"]),
        ("val/a 1 0\nval/b 1", ["0", "1"]),
        ('"val/a 1.png",0\nval/b.png,1', ["0", "1"]),
        ("path label\nval/a 1.png 0\nval/b.png 1", ["0", "1"]),
        ("label,file\n0,val/a 1.png\n1,val/b.png", ["0", "1"]),
        ("val/a 1.png\nval/b.png\n", [None, None]),
    ],
)
def test_a_text_list_is_a_manifest(tmp_path, text, wanted):
    names = ["val/a 1.png", "val/b.png"]
    written(tmp_path, images(*names, "val/unlisted.png") | {"val.txt": text.encode()})
    assert labels(tmp_path / "val.txt") == dict(zip(names, wanted, strict=True))
