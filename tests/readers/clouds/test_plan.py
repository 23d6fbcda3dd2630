import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orbitlib.errors import InputError
from orbitlib.readers.clouds import plan_cloud, read_cloud, read_piece


@pytest.mark.parametrize(
    ("header", "options", "taken", "why"),
    [
        ("n,Z,y,X (m),k", {}, ("X (m)", "y", "Z"), "axes"),
        ("n,a,b,c,k", {}, ("a", "b", "c"), "row counter: n; not numeric: k"),
        ("n,a,b,c,k", {"label": "A", "id": "n"}, ("b", "c"), "every numeric column"),
        ("n,a,b,c,k", {"columns": ["c", "n"]}, ("c", "n"), "as asked"),
        ("n,ID,b,c,k", {}, ("b", "c"), "row counter: n, ID"),
    ],
)
def test_the_plan_says_which_columns_it_took(write, header, options, taken, why):
    plan = plan_cloud(write("t.csv", f"{header}\n7,1,5,2,u\n8,4,5,0,v\n9,2,3,7,w\n"), **options)
    assert (plan.columns, plan.dimension) == (taken, len(taken))
    assert plan.description.startswith(", ".join(taken))
    assert why in plan.description


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "class"}, 'no column "class"; it has x, y, z, k. Pass one of those to --label.'),
        ({"id": "n"}, "--id"),
        ({"columns": "x,w"}, 'no column "w"'),
        ({"columns": "x,k"}, 'column "k" does not hold plain numbers'),
        ({"columns": "x,X"}, "twice"),
        ({"columns": []}, "--columns is empty"),
        ({"label": "k", "labels": "k.txt"}, "only one"),
    ],
)
def test_wrong_options_are_refused(write, refusal, options, message):
    assert message in refusal(write("t.csv", "x,y,z,k\n1,2,3,a\n"), **options)


def test_a_cloud_without_a_finite_row_is_refused(write, refusal):
    assert "no row has finite numbers" in refusal(write("t.csv", "a,b\n1,\nnan,2\n"), late=True)


def test_files_agree_by_name_in_any_order(write, refusal):
    first, second = write("1.csv", "a,b\n1,2\n"), write("2.tsv", "B\tnote\tA\n4\tok\t3\n")
    assert read_cloud([first, second]).points.tolist() == [[1, 2], [3, 4]]
    wider = write("3.csv", "a,b,c\n5,6,7\n")
    assert "3.csv: its coordinates are a, b, c" in refusal([first, wider])
    assert "1.csv: its coordinates are a, b," in refusal([wider, first])
    assert read_cloud([first, wider], columns="b,a").points.tolist() == [[2, 1], [6, 5]]
    metres, feet = write("m.csv", "a (m),b\n1,2\n"), write("ft.csv", "a (ft),b\n1,2\n")
    assert "ft.csv" in refusal([metres, feet])


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["."], ["a.xyz", "b.xyz", "deep/a.xyz"]),
        (["*.xyz", "a.xyz"], ["a.xyz", "b.xyz"]),
        (["**/a.*"], ["a.xyz", "deep/a.xyz"]),
        (["[b-c].xyz", "de?p"], ["b.xyz", "deep/a.xyz"]),
    ],
)
def test_folders_and_patterns_make_one_cloud(tmp_path, write, patterns, names):
    for name in ["a.xyz", "a.prj", "b.xyz", "deep/a.xyz", ".hidden.xyz", "_temporary/a.xyz"]:
        write(f"site [1]/{name}", "1 2 3\n")
    sources = [tmp_path / "site [1]" / pattern for pattern in patterns]
    assert read_cloud(sources, label="source").labels.tolist() == names


def test_an_existing_path_wins_over_a_pattern(write):
    write("t1.xyz", "1 2 3\n")
    assert read_cloud(write("t[1].xyz", "4 5 6\n")).points.tolist() == [[4, 5, 6]]


def test_a_column_called_source_wins_over_the_file_name(write):
    assert read_cloud(write("t.csv", "a,source\n1,lab\n"), label="source").labels[0] == "lab"


def test_sources_that_hold_no_cloud(tmp_path, write, refusal):
    assert "no such file" in refusal(tmp_path / "t.csv")
    assert "no point cloud found" in refusal(tmp_path / "*.csv")
    assert "unknown kind of file" in refusal(write("t.rcp", "?"))
    write("t.xyz", "1 2 3\n")
    write("README.txt", "Scanned in 2024\n")
    assert "several kinds of file (.txt, .xyz)" in refusal(tmp_path)


NAMES = [f"0{i % 7}" for i in range(100)]


@pytest.mark.parametrize("name", ["k.txt", "headed.csv", "k.npy", "k.parquet"])
def test_a_labels_file_stays_aligned_across_files_pieces_and_rejects(
    tmp_path, write, small_pieces, name
):
    points = np.random.default_rng(0).normal(size=(100, 2))
    points[[5, 95]] = np.nan
    np.save(tmp_path / "a.npy", points[:90])
    np.savetxt(tmp_path / "b.txt", points[90:])
    write("k.txt", "\r\n".join(NAMES) + "\r\n\r\n")
    write("headed.csv", "\ufeffclass\n" + "".join(f'"{name}"\n' for name in NAMES))
    np.save(tmp_path / "k.npy", NAMES)
    pq.write_table(pa.table({"k": NAMES}), tmp_path / "k.parquet")
    cloud = read_cloud([tmp_path / "a.npy", tmp_path / "b.txt"], labels=tmp_path / name)
    assert cloud.labels.tolist() == np.delete(NAMES, [5, 95]).tolist()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a\nb\n", "holds 2 labels, but the cloud has 3 rows"),
        ("a\nb\na\nb\n", "holds 4 labels"),
        ("0,a\n1,b\n2,c\n", "has 2 columns"),
        ("", "empty"),
        ("\ufeff", "holds 0 labels"),
    ],
)
def test_labels_that_do_not_line_up_are_refused(tmp_path, write, refusal, content, cause):
    np.save(tmp_path / "a.npy", np.eye(3))
    message = refusal(tmp_path / "a.npy", labels=write("k.csv", content))
    assert "k.csv" in message
    assert cause in message


def test_a_piece_travels_by_pickle_and_notices_a_changed_file(write):
    plan = pickle.loads(pickle.dumps(plan_cloud(write("t.xyz", "1 2 3\n"))))
    (chunk,) = read_piece(plan.pieces[0])
    assert (chunk.source, chunk.points.tolist(), plan.files[0].size) == ("t.xyz", [[1, 2, 3]], 6)
    write("t.xyz", "1 2 3\n4 5 6\n")
    with pytest.raises(InputError, match="changed"):
        next(read_piece(plan.pieces[0]))


def test_reading_text_imports_no_heavy_library(write):
    code = (
        "import sys; from orbitlib import read_cloud; read_cloud(sys.argv[1]);"
        "print(*{'torch', 'ray', 'prefect', 'laspy', 'trimesh', 'pypcd4'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", code, write("t.xyz", "1 2 3\n")]
    assert subprocess.run(command, capture_output=True, check=True).stdout.split() == []


@pytest.mark.parametrize(
    ("heading", "others"),
    [
        ("label", list("abcdefghijk")),
        ("Baum", list("01234567890")),
        ("tree", ["oak", "elm"] * 5 + ["oak"]),
    ],
)
def test_a_header_is_not_taken_for_a_missing_label(tmp_path, write, refusal, heading, others):
    np.save(tmp_path / "a.npy", np.eye(12))
    message = refusal(tmp_path / "a.npy", labels=write("k.txt", "\n".join([heading, *others])))
    assert f'"{heading}", looks like a header, and then it holds 11 labels for 12 rows' in message
    labels = write("k.txt", "\n".join(["class", heading, *others]))
    assert read_cloud(tmp_path / "a.npy", labels=labels).labels.tolist() == [heading, *others]


@pytest.mark.parametrize("size", [2**18, 2**24])
@pytest.mark.parametrize("before", [0, 3, 20_000])
def test_an_endless_line_is_named_for_what_it_is(tmp_path, write, refusal, size, before):
    text = "1.5,2.5,3.5\n" * before + "7" * size + "\n"
    np.save(tmp_path / "a.npy", np.eye(3))
    for message in (
        refusal(write("a.csv", text), late=True),
        refusal(tmp_path / "a.npy", labels=write("k.csv", text.replace(",", ""))),
    ):
        assert "a field of more than" in message or "a line of more than 8 MiB" in message
