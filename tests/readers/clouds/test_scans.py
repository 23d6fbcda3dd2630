import csv
import io
import struct

import laspy
import lazrs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trimesh
from pypcd4 import Encoding, PointCloud

from orbitlib.readers.clouds import plan_cloud, read_cloud

POINTS = np.random.default_rng(1).integers(-4000, 4000, (101, 3)) / 8
CLASSES = np.arange(101) % 5
SURVEY = POINTS + np.array([500_000, 5_000_000, 0])


def save_las(path, point_format=3):
    header = laspy.LasHeader(point_format=point_format)
    header.scales, header.offsets = [0.125] * 3, [500_000, 5_000_000, 0]
    header.add_extra_dim(laspy.ExtraBytesParams("height", "f4"))
    las = laspy.LasData(header)
    las.x, las.y, las.z = SURVEY.T
    las.classification, las.height = CLASSES, POINTS[:, 0]
    las.write(path)


def save_pcd(path, encoding):
    cloud = PointCloud.from_points(
        [*POINTS.T, CLASSES], ("x", "y", "z", "label"), (*[np.float32] * 3, np.uint32)
    )
    cloud.save(path, encoding)


def save_mesh(path, **options):
    trimesh.Trimesh(POINTS, np.arange(60).reshape(20, 3), process=False).export(path, **options)


@pytest.mark.parametrize("name", ["a.las", "a.LAZ"])
@pytest.mark.parametrize("point_format", [3, 6])
def test_las_gives_survey_units_and_attributes(tmp_path, small_pieces, name, point_format):
    save_las(tmp_path / name, point_format)
    assert len(plan_cloud(tmp_path).pieces) == 3
    cloud = read_cloud(tmp_path, label="Classification")
    assert np.array_equal(cloud.points, SURVEY)
    assert cloud.labels.tolist() == [str(k) for k in CLASSES]
    cloud = read_cloud(tmp_path, columns="X,height")
    assert np.array_equal(cloud.points, np.column_stack([SURVEY[:, 0], POINTS[:, 0]]))


def test_laz_with_uneven_chunks_as_in_copc(tmp_path, write, small_pieces):
    save_las(tmp_path / "a.laz", 6)
    content = (tmp_path / "a.laz").read_bytes()
    las = laspy.read(tmp_path / "a.laz")
    even, uneven = (lazrs.LazVlr.new_for_compression(6, 4, flag) for flag in (False, True))
    head = content[: las.header.offset_to_point_data]
    assert even.record_data() in head
    stream = io.BytesIO()
    stream.write(head.replace(even.record_data(), uneven.record_data()))
    compressor = lazrs.LasZipCompressor(stream, uneven)
    compressor.compress_chunks([part.tobytes() for part in np.split(las.points.array, [13, 63])])
    compressor.done()
    assert np.array_equal(read_cloud(write("b.laz", stream.getvalue())).points, SURVEY)


@pytest.mark.parametrize("encoding", [Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED])
def test_pcd(tmp_path, small_pieces, encoding):
    save_pcd(tmp_path / "a.pcd", encoding)
    cloud = read_cloud(tmp_path, label="label")
    assert np.array_equal(cloud.points, POINTS)
    assert cloud.labels.tolist() == [str(k) for k in CLASSES]


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.ply", {}), ("a.ply", {"encoding": "ascii"}), ("a.obj", {}), ("a.off", {})],
)
def test_a_mesh_gives_every_vertex_in_order(tmp_path, small_pieces, name, options):
    save_mesh(tmp_path / name, **options)
    assert np.array_equal(read_cloud(tmp_path).points, POINTS)


def test_big_endian_ply_with_a_camera_and_mixed_faces(write):
    header = (
        "ply\nformat binary_big_endian 1.0\nelement camera 1\nproperty double focal\n"
        "element vertex 2\nproperty uchar class\nproperty float32 x\nproperty short y\n"
        "property double z\nelement face 2\nproperty list uchar int vertex_indices\nend_header\n"
    )
    body = struct.pack(">d" + "Bfhd" * 2, 35, 200, 1.5, -2, 3.1, 7, 4.5, 5, 6.1)
    faces = struct.pack(">B3iB4i", 3, 0, 1, 0, 4, 0, 1, 0, 1)
    cloud = read_cloud(write("a.ply", header.encode() + body + faces), label="class")
    assert cloud.points.tolist() == [[1.5, -2, 3.1], [4.5, 5, 6.1]]
    assert cloud.labels.tolist() == ["200", "7"]


ROWS = "5648349.895 2 3\n4 5 6.5\n"
ASCII = {
    "a.ply": "ply\nformat ascii 1.0\ncomment é\nelement vertex 2\nproperty float x\n"
    "property float y\nproperty float z\nend_header\n" + ROWS,
    "a.pcd": "# .PCD\nVERSION .7\nFIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nCOUNT 1 1 1\nWIDTH 2\n"
    "HEIGHT 1\nPOINTS 2\nDATA ascii\n" + ROWS,
    "a.obj": "v 5648349.895 2 3 0.1 0.2 0.3\nvn 0 0 1\n  v\t4 5 6.5 # last\n",
    "a.off": "OFF\n# by hand\n2 0 0\n" + ROWS,
    "modelnet.off": "OFF2 0 0\n" + ROWS,
}


@pytest.mark.parametrize("name", ASCII)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \n", "\n  \n"])
def test_ascii_formats_keep_survey_digits_whatever_their_line_ends(write, name, line_end):
    cloud = read_cloud(write(name, "\ufeff" + ASCII[name].replace("\n", line_end).rstrip()))
    assert cloud.points.tolist() == [[5648349.895, 2, 3], [4, 5, 6.5]]


SAVERS = {
    "a.las": save_las,
    "a.laz": save_las,
    "a.npy": lambda path: np.save(path, POINTS),
    "a.npz": lambda path: np.savez(path, POINTS),
    "a.parquet": lambda path: pq.write_table(pa.table({"v": POINTS.tolist()}), path),
    "ascii.pcd": lambda path: save_pcd(path, Encoding.ASCII),
    "binary.pcd": lambda path: save_pcd(path, Encoding.BINARY),
    "packed.pcd": lambda path: save_pcd(path, Encoding.BINARY_COMPRESSED),
    "ascii.ply": lambda path: save_mesh(path, encoding="ascii"),
    "binary.ply": save_mesh,
    "a.off": save_mesh,
}


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_cut_anywhere_is_an_error_that_names_it(tmp_path, write, refusal, name):
    SAVERS[name](tmp_path / name)
    content = (tmp_path / name).read_bytes()
    for size in [0, 3, *np.random.default_rng(2).integers(0, len(content) - 60, 12)]:
        assert name in refusal(write(name, content[:size]), late=True)
    assert "truncated" in refusal(write(name, content[:-60]), late=True)


@pytest.mark.parametrize("name", [*SAVERS, "a.obj", "a.csv"])
def test_a_file_of_another_kind_is_an_error_that_names_it(write, refusal, name):
    assert name in refusal(write(name, "<html>\n<p>Not found</p>\n</html>\n"), late=True)


def test_formats_that_are_read_whole_have_a_limit(write, refusal):
    path = write("a.obj", "v 1 2 3\n")
    with path.open("ab") as file:
        file.truncate(65 * 2**20)
    assert "up to 64 MiB" in refusal(path)
    header = ASCII["a.pcd"].replace("2\n", "30000000\n").replace("ascii", "binary_compressed")
    assert "up to 256 MiB" in refusal(write("a.pcd", header))


def test_real_clouds_agree_with_independent_readers(shared_data):
    with (shared_data / "clouds.tsv").open() as file:
        expected = list(csv.DictReader(file, delimiter="\t"))
    assert expected
    for row in expected:
        axes = row["notes"].partition("; axes ")[2].partition(";")[0]
        points = read_cloud(shared_data / "clouds" / row["file"], axes or None).points
        assert len(points) == int(row["finite_points"]), row["file"]
        for name in ("min", "max", "mean"):
            values = [float(value) for value in row[name].split(",")]
            found = getattr(points, name)(axis=0)
            np.testing.assert_allclose(found, values, rtol=1e-9, err_msg=row["file"])
