import csv
import io

import numpy as np
import pandas as pd
import pytest

from orbitlib.readers.clouds import plan_cloud, read_cloud
from orbitlib.readers.clouds.formats.text.stream import TextTable

POINTS = [[1.5, 2.25, -3.125], [4.5, 1234.5, 6.75], [7.5, 8.25, 0.5]]
BODY = "1.5,2.25,-3.125,cat\n4.5,1234.5,6.75,NA\n7.5,8.25,0.5,café\n"
CLEAN = "a,b,c,kind\n" + BODY
BARE = "1.5 2.25 -3.125 9 8 7\n4.5 1234.5 6.75 6 5 4\n7.5 8.25 0.5 3 2 1\n"

SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "spaces and decimal commas": CLEAN.replace(",", " ").replace(".", ","),
    "aligned": "  " + CLEAN.replace(",", "  \t ").replace("\n", " \n  "),
    "padded": CLEAN.replace(",", " , "),
    "quoted": '"' + CLEAN.replace(",", '","').replace("\n", '"\n"')[:-1],
    "title": "Survey of 3 May, north side\n\n" + CLEAN,
    "padded title": "Survey,,,\nRows,3,,\n,,,\n" + CLEAN,
    "excel separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "comments": '# a 5" pipe\n' + CLEAN.replace("cat\n", "cat\n#9,9,9,old\n// later\n") + "# end",
    "header in a comment": "# scan\n# " + CLEAN,
    "units": "a,b,c,kind\nm,m,m/s,\n" + BODY,
    "groups": "position,,,about\n" + CLEAN,
    "empty rows": CLEAN.replace("cat\n", "cat\n\n  \n,,,\n") + ",,,\n\n",
    "empty last column": CLEAN.replace("\n", ",\n"),
    "empty last column in the data only": "a,b,c,kind\n" + BODY.replace("\n", ",\n"),
    "repeated header": CLEAN.replace("cat\n", "cat\na,b,c,kind\n"),
    "typographic minus": CLEAN.replace("-", "−"),
    "exponents": CLEAN.replace("1234.5", "+1.2345E+03"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "row names from R": '"a" "b" "c" "kind"\n'
    + "".join(f'"{i}" {row}\n' for i, row in enumerate(BODY.replace(",", " ").splitlines(), 1)),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(write, way):
    cloud = read_cloud(write("t.csv", SAVED_AS[way]), label="kind")
    assert cloud.points.tolist() == POINTS
    assert cloud.labels.tolist() == ["cat", "NA", "café"]
    assert (cloud.columns, cloud.rejected) == (("a", "b", "c"), 0)


@pytest.mark.parametrize(
    "content",
    [
        BARE,
        "\ufeff" + BARE,
        "3\n" + BARE,
        "1\n" + BARE.replace("7\n", "7\n2\n"),
        "North wall\n" + BARE,
        "# made by our scanner on Monday\n" + BARE,
        "#made by our scanner on Monday\n" + BARE,
        "//X,Y,Z,R,G,B\n" + BARE,
        "X (m) Y (m) Z (m) R G B\n" + BARE,
        BARE.replace(" ", ", "),
        "North wall,,,,,\n,,,,,\n" + BARE.replace(" ", ","),
        BARE.replace(".", ","),
        BARE.replace(" 9", "\t9").replace(" 6 ", "\t6 ").replace(" 3", "\t3"),
        "3\nwater\nO 1.5 2.25 -3.125\nH 4.5 1234.5 6.75\nH 7.5 8.25 0.5\n",
    ],
)
def test_a_scan_gives_its_first_three_columns(write, content):
    cloud = read_cloud(write("t.xyz", content))
    assert (cloud.points.tolist(), cloud.rejected) == (POINTS, 0)


def test_columns_without_a_header_count_from_zero(write):
    assert read_cloud(write("t.txt", BARE)).points.shape == (3, 6)
    cloud = read_cloud(write("t.pts", BARE), columns="2,x", label="5")
    assert (cloud.points[0].tolist(), cloud.labels.tolist()) == ([-3.125, 1.5], ["7", "4", "1"])


def test_spaces_in_labels_are_not_separators(write):
    cloud = read_cloud(write("t.tsv", "1.5\t2\tplot 7\n3.5\t9\tplot 8\n"), label="2")
    assert cloud.points.tolist() == [[1.5, 2], [3.5, 9]]
    assert cloud.labels.tolist() == ["plot 7", "plot 8"]


@pytest.mark.parametrize("index", [True, False])
def test_the_header_and_index_that_pandas_adds_are_not_points(tmp_path, index):
    points = [[0.5, 1, 2], [0, 1, 2], [7, 5, 3], [2, 2, 8]]
    pd.DataFrame(points, index=[9, 2, 4, 0]).to_csv(tmp_path / "t.csv", index=index)
    assert read_cloud(tmp_path / "t.csv").points.tolist() == points


def test_wavelengths_can_be_column_names(write):
    cloud = read_cloud(write("t.csv", "sample,400,410\nA,0.5,0.7\nB,0.1,0.2\n"))
    assert (cloud.columns, cloud.points.tolist()) == (("400", "410"), [[0.5, 0.7], [0.1, 0.2]])


def test_labels_and_ids_are_the_users_text(write):
    text = 'id,x,y,z,k\n007,1,2,3,"say ""hi"", Bo"\n1e3,4,5,6,\n1.10,7,8,9,"two\nlines"\n'
    cloud = read_cloud(write("t.csv", text), label="k", id="id")
    assert cloud.labels.tolist() == ['say "hi", Bo', None, "two\nlines"]
    assert cloud.ids.tolist() == ["007", "1e3", "1.10"]


@pytest.mark.parametrize("header", ["k,a,b\n", "# k,a,b\n", ""])
@pytest.mark.parametrize(
    "labels", [["#f00", "# old", "oak"], ["% cover", "oak", "// x"], ["% a", "% b", "# c"]]
)
def test_a_label_may_begin_like_a_comment(write, header, labels):
    rows = [f"{label},{n}.5,{n * n}.25\n" for n, label in enumerate(labels)]
    text = header + rows[0] + "# north, south, east\n" + "".join(rows[1:])
    cloud = read_cloud(write("t.csv", text), label="k" if header else "0")
    assert (cloud.labels.tolist(), cloud.rejected) == (labels, 0)


def test_every_data_row_is_accounted_for(write, accounts):
    text = (
        "x,y,z,k\nfail,fail,fail,a\n1,2,3,a\n\n#N/A,2,3,a\n1,,3,a\n1,2,-inf,a\n1,2\n"
        "4,5,6,a\n-1.#IND,2,3,a\n5,7,9,Total\n"
    )
    assert accounts(write("t.csv", text)) == (
        [1, 6],
        {
            0: "'fail' in column \"x\" is not a number",
            2: "missing coordinate",
            3: "missing coordinate",
            4: "infinite coordinate",
            5: "has 2 fields, not 4",
            7: "missing coordinate",
            8: "a row of totals",
        },
    )


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("t.csv", "", "empty"),
        ("t.csv", "x,y,z\n", "no rows of numbers"),
        ("t.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv", "x,y,z\n1,5,2,5,3,5\n4,5,6,5,7,5\n", "line 1 has 3 fields"),
        ("t.tsv", "x\ty\n1,234\t5\n12,500\t6\n", "decimals or thousands"),
        ("t.csv", CLEAN.replace("1234.5", '"1,234.5"'), "row 2 has '1,234.5' in column \"b\""),
        ("t.csv", "x;y\n1,5;2,5\n1.234;3,5\n", "'1.234'"),
        ("t.csv", CLEAN.replace("-3.125", "(3.125)"), "'(3.125)'"),
        ("t.csv", CLEAN.replace("NA", '"NA'), "row 2 has an unbalanced quote"),
        ("t.csv", CLEAN + "7.5,8.", "truncated"),
        ("t.pts", "4\n" + BARE, "promises 4 points and holds 3"),
    ],
)
def test_a_refusal_names_the_file_and_the_cause(write, refusal, name, content, cause):
    message = refusal(write(name, content), late=True)
    assert name in message
    assert cause in message


@pytest.mark.parametrize("seed", range(12))
def test_random_tables_survive_blocks_and_both_parsers(
    write, accounts, small_pieces, monkeypatch, seed
):
    rng = np.random.default_rng(seed)
    delimiter, line_end = ",;\t "[seed % 4], ["\n", "\r\n", "\r"][seed % 3]
    decimal = "," if seed % 8 in (1, 2, 3) else "."
    points = rng.normal(size=(300, 3)) * 10.0 ** rng.integers(-8, 9, 3)
    points[rng.integers(0, 300, 8), rng.integers(0, 3, 8)] = np.nan
    words = ["007", "NA", "né", "a,b;c", 'say "hi"', "two  words", "#1", "two\nlines"]
    odds = np.array([30, 30, 30, 1, 1, 1, 1, delimiter != " "])
    labels = rng.choice(words, 300, p=odds / odds.sum())
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\r\n")
    writer.writerow(["p", "q", "r", "k"])
    for point, label in zip(points.tolist(), labels, strict=True):
        cells = [repr(value).replace(".", decimal).replace("nan", "NA") for value in point]
        writer.writerow([*cells, label])
        if rng.random() < 0.02:
            text.write(rng.choice(["", "# 1,2;3", delimiter * 3]) + "\r\n")
    path = write("t.txt", text.getvalue().replace("\r\n", line_end))
    finite = np.isfinite(points).all(axis=1)

    tidy = []
    parse = TextTable._parse_tidy
    monkeypatch.setattr(TextTable, "_parse_tidy", lambda *a: tidy.append(parse(*a)) or tidy[-1])
    cloud = read_cloud(path, label="k")
    assert any(tidy)
    assert np.array_equal(cloud.points, points[finite])
    assert cloud.labels.tolist() == labels[finite].tolist()
    rows = accounts(path, label="k")
    assert rows[0] == np.flatnonzero(finite).tolist()
    monkeypatch.setattr(TextTable, "_parse_tidy", lambda *a: None)
    assert accounts(path, label="k") == rows


def test_a_fault_beyond_the_sample_is_found_when_reading(write, refusal):
    rows = "1.5,2.5,3.5,oak\n" * 5000
    for fault, cause in [(b'1,2,3,"oak\n', "quote"), (b"1,2,3,\xe9\n", "UTF-8")]:
        path = write("t.csv", b"x,y,z,k\n" + rows.encode() + fault + rows.encode())
        assert plan_cloud(path).dimension == 3
        assert cause in refusal(path, late=True, label="k")


def test_the_plan_already_refuses_a_bad_number_in_the_first_rows(write, refusal):
    assert "'(3.125)'" in refusal(write("t.csv", CLEAN.replace("-3.125", "(3.125)")))


def test_stray_lines_deep_in_a_file_keep_their_row_numbers(write, accounts):
    lines = ["1.5 2.5 3.5"] * 20_000
    lines[9000], lines[15_000] = "1.5 lost 3.5", "1.5 2.5"
    rows, rejects = accounts(write("t.xyz", "\n".join(lines)))
    assert rejects == {
        9000: "'lost' in column \"y\" is not a number",
        15_000: "has 2 fields, not 3",
    }
    assert len(rows) == 19_998


def table(rows, spelling="{:g}"):
    return "".join(",".join(map(spelling.format, row)) + "\n" for row in rows)


TIMES = np.linspace(0, 6.1, 100)
SCATTER = np.random.default_rng(3).normal(size=(40, 3))


@pytest.mark.parametrize(
    "points",
    [
        np.column_stack([TIMES, np.cos(TIMES)]),
        np.column_stack([TIMES, np.cos(TIMES), 2 + np.sin(TIMES)]),
        np.array([[0, 1, 2], [0.5, 3, 1], [2, 0.25, 7]]),
    ],
)
def test_a_first_point_of_0_1_2_is_no_header(write, points):
    assert read_cloud(write("t.csv", table(points))).points == pytest.approx(points, abs=1e-5)


@pytest.mark.parametrize(
    "points", [SCATTER, SCATTER[:, :2], SCATTER.round(2), np.column_stack([TIMES, np.cos(TIMES)])]
)
def test_the_positions_that_pandas_writes_are_a_header(write, points):
    text = pd.DataFrame(points).to_csv(index=False)
    assert np.array_equal(read_cloud(write("t.csv", text)).points, points)


@pytest.mark.parametrize(
    "text",
    [
        "0,1\n" + table(SCATTER[:, :2], "{:.4f}"),
        "0,1,2\n3,1,4\n1,5,9\n2,6,5\n",
        "400,410,420\n" + table(SCATTER),
        "species,2019,2020\noak,1500,3000\nelm,2500,1200\nash,900,2100\n",
    ],
)
def test_a_first_row_that_the_numbers_leave_open_needs_the_flag(write, refusal, text):
    path, lines = write("t.csv", text), text.count("\n")
    assert "Pass --header or --no-header" in refusal(path)
    assert len(read_cloud(path, header=True).points) == lines - 1
    assert len(read_cloud(path, header=False).points) == lines


def test_a_first_label_like_a_heading_is_a_label(write):
    text = "target,1.5,0.5,2.5\nwall,0.25,3.5,1.5\nwall,2.5,0.75,0.5\n"
    assert len(read_cloud(write("t.csv", text)).points) == 3


@pytest.mark.parametrize(
    ("closing", "totals"),
    [
        ({"average": [0.7, -0.9, 0.4]}, 0),
        ({"total": [0.7, -0.9, 0.4]}, 0),
        ({"centre": "mean"}, 0),
        ({"Average": "mean"}, 1),
        ({"Итого": "sum"}, 1),
        ({"Total": "sum", "Mean": "mean"}, 2),
    ],
)
def test_totals_are_known_by_their_numbers(write, accounts, small_pieces, closing, totals):
    points = np.random.default_rng(4).uniform(-1, 2, (400, 3))
    rows = [("good", point) for point in points]
    rows += [(k, getattr(points, v)(0) if isinstance(v, str) else v) for k, v in closing.items()]
    text = "grade,x,y,z\n" + "".join(f"{k},{table([row], '{:.3f}')}" for k, row in rows)
    kept, rejects = accounts(write("t.csv", text))
    assert (len(kept), list(rejects.values())) == (len(rows) - totals, ["a row of totals"] * totals)


SURVEY = (SCATTER + np.array([431_000, 5_412_000, 200])).round(3)


def survey(numbers, header):
    return header + "".join(
        f"{n},{x},{y},{z},GND\n" for n, (x, y, z) in zip(numbers, SURVEY, strict=True)
    )


NUMBERED = [("t.csv", ""), ("t.xyz", ""), ("t.csv", "Point,Along,Across,Height,Code\n")]


@pytest.mark.parametrize(("name", "header"), NUMBERED)
def test_point_numbers_are_no_coordinate(write, name, header):
    path = write(name, survey([*range(101, 121), *range(501, 521)], header))
    assert np.array_equal(read_cloud(path).points, SURVEY)


@pytest.mark.parametrize(("name", "header"), NUMBERED)
@pytest.mark.parametrize("numbers", [range(10, 410, 10), [n * 17 % 41 for n in range(1, 41)]])
def test_numbers_that_may_be_a_coordinate_need_the_columns(write, refusal, name, header, numbers):
    path = write(name, survey(numbers, header))
    assert "point numbers" in refusal(path)
    columns = "Along,Across,Height" if header else "1,2,3"
    assert np.array_equal(read_cloud(path, columns).points, SURVEY)


def test_point_numbers_in_the_last_column_or_with_a_decimal_point(write, refusal):
    rows = np.column_stack([SURVEY, [*range(101, 121), *range(501, 521)]])
    assert np.array_equal(read_cloud(write("t.csv", table(rows, "{:.10g}"))).points, SURVEY)
    assert 'column "3" may hold point numbers' in refusal(write("t.csv", table(rows, "{:.3f}")))
