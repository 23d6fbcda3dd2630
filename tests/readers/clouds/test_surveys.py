"""Scans as loose writers leave them, their reference systems, and `where`."""

import io
import json
import struct

import duckdb
import laspy
import lzf
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pye57
import pyproj
import pytest
import trimesh

from orbitlib.readers.clouds import plan_cloud, read_cloud
from tests.scans import write_las

POINTS = np.random.default_rng(1).integers(0, 4000, (40, 3)) / 8
KINDS = np.arange(40) % 4
TEXT = "".join(f"{x} {y} {z}\n" for x, y, z in POINTS).encode()
BINARY = POINTS.astype("<f4").tobytes()


def patched(path, offset, layout, *values):
    content = bytearray(path.read_bytes())
    struct.pack_into(layout, content, offset, *values)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("name", ["a.las", "a.laz"])
@pytest.mark.parametrize("point_format", [1, 6])
def test_withheld_points_are_rejects(tmp_path, accounts, name, point_format):
    path = write_las(tmp_path / name, POINTS, None, point_format, withheld=KINDS == 1)
    rows, rejects = accounts(path)
    assert rows == np.flatnonzero(KINDS != 1).tolist()
    assert set(rejects.values()) == {"withheld, which in LAS means deleted"}


@pytest.mark.parametrize("odd", [b"intensity", b"", b"first", b"X", b"H\xf6he", b"bit_fields"])
def test_an_extra_attribute_with_an_odd_name_costs_nothing_else(tmp_path, write, odd):
    path = tmp_path / "a.las"
    header = laspy.LasHeader(point_format=6)
    scaled = laspy.ExtraBytesParams("last", "i2", scales=np.array([0.5]), offsets=np.array([9.0]))
    header.add_extra_dims(
        [*(laspy.ExtraBytesParams(n, "3u2") for n in ("first", "odd?odd?odd")), scaled]
    )
    header.vlrs.append(laspy.VLR("survey?", 1, "", b"1234"))
    header.scales, las = [0.125] * 3, laspy.LasData(header)
    las.x, las.y, las.z = POINTS.T
    las.last, las.intensity = KINDS + 9.5, KINDS
    las.write(path)
    content = path.read_bytes().replace(b"odd?odd?odd", odd.ljust(11, b"\0"))
    write("a.las", content.replace(b"survey?", b"survey\xe4"))
    assert np.array_equal(read_cloud(path).points, POINTS)
    assert np.array_equal(read_cloud(path, "last,intensity").points.T, [KINDS + 9.5, KINDS])


def test_a_las_header_past_its_limits(tmp_path, refusal):
    for offset in (100, 243):
        path = patched(write_las(tmp_path / "a.las", POINTS), 235, "<Q", 400)
        assert "4,000,000,000 records of metadata" in refusal(
            patched(path, offset, "<I", 4 * 10**9)
        )


HEADERS = [
    "VERSION .5\nFIELDS x y z\nSIZE 4 4 4\nTYPE f f f\nWIDTH 40\nHEIGHT 1\nPOINTS 40\n",
    "# .PCD v.5\nCOLUMNS x y z\nPOINTS 40\n",
    "fields\tx  y z\nsize 4 4 4 # bytes\ntype F F F\ncount 0 0 0\n\nheight 4\nwidth 10\n",
]


@pytest.mark.parametrize("header", HEADERS)
@pytest.mark.parametrize(("data", "body"), [("ascii", TEXT), ("BINARY", BINARY)])
def test_old_and_loose_pcd_headers(write, header, data, body):
    path = write("a.pcd", f"{header}DATA {data}\n".encode() + body)
    assert np.array_equal(read_cloud(path).points, POINTS)


def test_pcd_padding(write):
    head = f"{HEADERS[0]}DATA binary\n".encode()
    packed = lzf.compress(columns := POINTS.T.astype("<f4").tobytes(), 999)
    padded = b"FIELDS x y z _\nSIZE 4 4 4 1\nTYPE F F F U\nCOUNT 1 1 1 4\nPOINTS 40\n"
    for content in (
        head.ljust(4096, b"\0") + BINARY,
        (head + BINARY).ljust(4096 + len(BINARY), b"\0"),
        padded
        + b"DATA binary_compressed\n"
        + struct.pack("<II", len(packed), len(columns))
        + packed,
    ):
        assert np.array_equal(read_cloud(write("a.pcd", content)).points, POINTS)


def test_a_pcd_count_past_the_limit(write, refusal):
    path = write("a.pcd", "FIELDS x y z\nCOUNT 1 1 1000000000\nPOINTS 1\nDATA ascii\n1 2 3\n")
    assert "COUNT adds up to 1,000,000,002" in refusal(path)


@pytest.mark.parametrize("order", ["ascii", "binary_little_endian", "binary_big_endian"])
def test_ply_with_lists_in_and_before_its_vertices(write, small_pieces, order):
    def row(layout, *values):
        if order == "ascii":
            return f"{' '.join(map(str, values))}\n".encode()
        return struct.pack("<>"["big" in order] + layout, *values)

    header = (
        f"ply\nformat {order} 1.0\nelement face 1\nproperty list uchar int vertex_indices\n"
        "element vertex 40\nproperty float x\nproperty list ushort int views\nproperty float y\n"
        "property double z\nproperty uchar kind\nend_header\n"
    )
    rows = (
        row(f"fH{k}ifdB", x, k, *range(k), y, z, k)
        for (x, y, z), k in zip(POINTS, KINDS, strict=True)
    )
    cloud = read_cloud(
        write("a.ply", header.encode() + row("B4i", 4, 0, 1, 2, 3) + b"".join(rows)), label="kind"
    )
    assert np.array_equal(cloud.points, POINTS)
    assert cloud.labels.tolist() == list(map(str, KINDS))


def test_ply_with_decimals_in_columns_of_integers(write):
    names = "".join(
        f"property {p}\n" for p in ("int x", "int y", "short z", "uchar red", "int64 id")
    )
    text = f"ply\nformat ascii 1.0\nelement vertex 2\n{names}end_header\n"
    cloud = read_cloud(
        write("a.ply", f"{text}1.5 2 3 255.000 {2**60 + 1}\n4 5 6e4 7 8\n"), label="red", id="id"
    )
    assert cloud.points.tolist() == [[1.5, 2, 3], [4, 5, 60000]]
    assert (cloud.labels.tolist(), cloud.ids[0]) == (["255", "7"], str(2**60 + 1))


@pytest.mark.parametrize("kind", ["stl", "stl_ascii"])
def test_stl_gives_each_corner_once(write, refusal, kind):
    mesh = trimesh.creation.box((2, 4, 6))
    content = mesh.export(file_type=kind)
    content = content.encode() if kind == "stl_ascii" else b"solid" + content[5:]
    assert sorted(read_cloud(write("a.stl", content)).points.tolist()) == sorted(
        mesh.vertices.tolist()
    )
    assert "truncated" in refusal(write("a.stl", content[:-70]), late=True)


def test_asc_is_a_scan_and_not_a_grid_and_yields_to_other_files_beside_it(tmp_path, write, refusal):
    write("a.asc", TEXT.replace(b"\n", b" 255 0 0\n"))
    assert np.array_equal(read_cloud(tmp_path).points, POINTS)
    assert "Esri grid" in refusal(write("a.asc", "ncols 3\nnrows 1\ncellsize 1\n1 2 3\n"))
    write("b.xyz", TEXT)
    assert np.array_equal(read_cloud(tmp_path).points, POINTS)


def test_e57_scans_are_moved_by_their_poses(tmp_path, small_pieces):
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        scan = {f"cartesian{a}": POINTS[:, n].copy() for n, a in enumerate("XYZ")}
        file.write_scan_raw(scan | {"cartesianInvalidState": (KINDS == 0).astype("b")})
        file.write_scan_raw(
            scan, rotation=np.array([1, 0, 0, 1]) / 2**0.5, translation=np.array([5e5, 0, 1])
        )
    cloud = read_cloud(tmp_path, label="scan")
    turned = POINTS[:, [1, 0, 2]] * [-1, 1, 1] + [5e5, 0, 1]
    assert cloud.points == pytest.approx(np.vstack([POINTS[KINDS != 0], turned]), abs=1e-6)
    assert (cloud.labels.tolist(), cloud.rejected) == (["0"] * 30 + ["1"] * 40, 10)


def geoparquet(path, shapes, crs=None, **columns):
    geo = {"primary_column": "shape", "columns": {"shape": {"crs": crs}}}
    table = pa.table(
        {"heat": KINDS * 1.5, **columns, "shape": shapes}, metadata={"geo": json.dumps(geo)}
    )
    pq.write_table(table, path)
    return path


@pytest.mark.parametrize(
    "shapes",
    [
        [struct.pack("<BI3d", 1, 1001, *p) for p in POINTS],
        [struct.pack(">BI4d", 0, 3001, *p, 7) for p in POINTS],
        [struct.pack("<BII3d", 1, 0xA0000001, 32610, *p) for p in POINTS],
        [dict(zip("xyz", p, strict=True)) for p in POINTS],
    ],
)
def test_geoparquet_gives_its_geometry_and_not_its_attributes(tmp_path, shapes):
    path = geoparquet(tmp_path / "a.parquet", shapes, pyproj.CRS(32610).to_json_dict())
    cloud = read_cloud(path, where="z > 250")
    assert np.array_equal(cloud.points, POINTS[POINTS[:, 2] > 250])
    assert cloud.crs == "EPSG:32610"
    geoparquet(path, shapes, x=KINDS, y=KINDS, z=KINDS)
    assert np.array_equal(read_cloud(path).points, POINTS)


def test_geoparquet_in_a_plane_and_with_other_shapes(tmp_path, accounts, refusal):
    flat, line = (
        [struct.pack("<BI2d", 1, 1, *p[:2]) for p in POINTS],
        struct.pack("<BII4d", 1, 2, 2, 0, 0, 1, 1),
    )
    path = tmp_path / "a.parquet"
    assert np.array_equal(read_cloud(geoparquet(path, flat)).points, POINTS[:, :2])
    assert np.array_equal(read_cloud(geoparquet(path, flat, z=POINTS[:, 2])).points, POINTS)
    rejects = accounts(geoparquet(path, [None, line, *flat[2:]]))[1]
    assert rejects == {0: "missing coordinate", 1: "its geometry is a LineString, not a point"}
    assert "not points" in refusal(geoparquet(path, [line] * 40))


def test_one_system_in_many_spellings_is_one_and_two_are_refused_by_name(tmp_path, write, refusal):
    write("b.prj", pyproj.CRS(26910).to_wkt("WKT1_ESRI"))
    files = [
        write_las(tmp_path / "keys.las", POINTS, "EPSG:26910", 3),
        write_las(tmp_path / "heights.las", POINTS, "EPSG:26910+5703"),
        write_las(tmp_path / "none.las", POINTS),
        write("b.xyz", TEXT),
    ]
    assert pyproj.CRS(plan_cloud(files).crs) == pyproj.CRS("EPSG:26910+5703")
    assert plan_cloud(files[0]).crs == "EPSG:26910"
    for other, name in (("EPSG:26911", "zone 11N"), ("EPSG:26910+6360", "ftUS")):
        message = refusal([*files, odd := write_las(tmp_path / "odd.las", POINTS, other)])
        assert name in message
        assert "zone 10N" in message
    assert plan_cloud([files[0], odd], "intensity,classification").crs is None


def save_as(folder, suffix):
    columns = dict(zip("xyz", POINTS.T, strict=True)) | {"classification": KINDS.astype("u1")}
    path = folder / f"a{suffix}"
    if suffix == ".laz":
        write_las(path, POINTS, scale=0.125, classification=KINDS)
    elif suffix == ".npz":
        np.savez(path, **columns)
    elif suffix == ".parquet":
        pq.write_table(pa.table(columns), path)
    else:
        np.savetxt(text := io.StringIO(), np.column_stack([POINTS, KINDS]), "%.3f", ";")
        path.write_text(f"{';'.join(columns)}\n{text.getvalue().replace('.', ',')}")
    return path


@pytest.mark.parametrize("suffix", [".laz", ".npz", ".parquet", ".csv"])
def test_where_filters_on_any_column(tmp_path, write, small_pieces, suffix):
    labels, kept = (
        write("k.txt", "\n".join(map(str, range(40)))),
        (KINDS == 2) & (POINTS[:, 2] < 300),
    )
    condition = "Classification * 200 = 400 AND z < 300 -- the ground"
    cloud = read_cloud(save_as(tmp_path, suffix), where=condition, labels=labels)
    assert np.array_equal(cloud.points, POINTS[kept])
    assert cloud.labels.tolist() == [str(row) for row in np.flatnonzero(kept)]
    assert (cloud.left_out, cloud.rejected) == (40 - kept.sum(), 0)


def test_where_on_text_and_on_missing_values(write):
    path = write("a.csv", "x,y,z,tree kind,age\n1,2,3,oak,\n4,5,6,elm,nan\n7,8,9,it's,007\n")
    for condition, expected in (
        ("\"tree kind\" IN ('oak', 'it''s')", [1, 7]),
        ("age > 5", [7]),
        ("age IS NULL", [1, 4]),
    ):
        assert read_cloud(path, where=condition).points[:, 0].tolist() == expected


@pytest.mark.parametrize(
    "condition",
    [
        "true; COPY (SELECT 1) TO '{folder}/b'",
        "true); COPY (SELECT 1) TO '{folder}/b'; SELECT (1",
        "(SELECT count(*) FROM read_csv('{folder}/a.csv')) > 0",
        "z < avg(z) OVER ()",
        "z = 'high'",
        "(" * 3000 + "z" + ")" * 3000,
        " ",
    ],
)
def test_a_condition_is_only_a_condition_on_a_row(tmp_path, refusal, condition):
    if condition.startswith("((") and duckdb.__version__.startswith("1."):
        pytest.skip("DuckDB 1 takes any depth of brackets")
    path = save_as(tmp_path, ".csv")
    assert "--where" in refusal(path, late=True, where=condition.format(folder=tmp_path))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("data", ["ascii", "binary", "binary_compressed"])
@pytest.mark.parametrize(("name", "is_stored"), [("_", False), ("ring", False), ("ring", True)])
def test_the_data_says_what_a_count_of_zero_means(write, data, name, is_stored):
    values = np.insert(POINTS, 2, 7, axis=1).astype("<f4") if is_stored else POINTS.astype("<f4")
    packed = lzf.compress(values.T.tobytes(), 9999)
    body = {
        "ascii": "".join(" ".join(map(str, row)) + "\n" for row in values.tolist()).encode(),
        "binary": values.tobytes(),
        "binary_compressed": struct.pack("<II", len(packed), values.nbytes) + packed,
    }[data]
    head = f"FIELDS x y {name} z\nCOUNT 1 1 0 1\nPOINTS 40\nDATA {data}\n"
    assert np.array_equal(read_cloud(write("a.pcd", head.encode() + body)).points, POINTS)


def float_ply(names, values, order="binary_little_endian"):
    properties = "".join(f"property float {name}\n" for name in names.split())
    head = f"ply\nformat {order} 1.0\nelement vertex {len(values)}\n{properties}end_header\n"
    text = "".join(" ".join(map(str, row)) + "\n" for row in values.tolist())
    return head.encode() + (text.encode() if order == "ascii" else values.astype("<f4").tobytes())


@pytest.mark.parametrize("order", ["ascii", "binary_little_endian"])
def test_ply_with_a_repeated_property(write, refusal, order):
    values = POINTS[:, [0, 1, 2, 0, 1]]
    for names in ("x y z red red", "x y z x y"):
        cloud = read_cloud(write("a.ply", float_ply(names, values, order)))
        assert np.array_equal(cloud.points, POINTS)
    path = write("a.ply", float_ply("x y z z red", values, order))
    assert "z, z (2) could each be an axis" in refusal(path)
    assert np.array_equal(read_cloud(path, "x,y,z (2)").points, values[:, [0, 1, 3]])


def test_other_properties_are_no_positions(write, refusal):
    path = write("a.ply", float_ply("nx ny nz", POINTS))
    assert "no x, y and z, but nx, ny, nz. Name the coordinates with --columns" in refusal(path)
    assert np.array_equal(read_cloud(path, "nx,ny,nz").points, POINTS)
    splat = float_ply("packed_position packed_rotation packed_scale", POINTS)
    assert "compressed splat" in refusal(write("a.ply", splat))
    normals = b"FIELDS normal_x normal_y normal_z\nPOINTS 40\nDATA binary\n" + BINARY
    assert "no x, y and z" in refusal(write("a.pcd", normals))
