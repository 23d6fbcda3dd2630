"""Mutate small valid files of each format, and expect only a result or an `InputError`.

`python -m tests.fuzzing CASES [FIRST]` prints the cases that give anything else. A case's number
is its seed. Each may take 2 s of CPU time and 1 GiB of memory.
"""

import collections
import contextlib
import io
import json
import os
import random
import re
import resource
import signal
import struct
import sys
import tarfile
import tempfile
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import trimesh
from PIL import Image
from pypcd4 import Encoding, PointCloud

from flows.jobs_file import read_jobs
from orbitlib.errors import InputError
from orbitlib.lyapunov.models.class_names import ClassNames
from orbitlib.readers.clouds import read_cloud
from orbitlib.readers.images.archives import list_archive
from orbitlib.readers.images.decoding import read_image
from orbitlib.readers.images.fetching import read_entries
from orbitlib.readers.images.listing import list_images
from tests.pictures import picture, samples, write_parquet, write_tar
from tests.scans import write_las

POINTS = np.random.default_rng(0).integers(0, 999, (12, 3)) / 8
WORDS = [
    *(b"", b"0", b"-1", b"1e999", b"nan", b"4294967295", b"1000000000", b"9" * 30, b"9" * 5000),
    *(b'"', b"\n", b"\r", b"\0", b"#", b",", b"[" * 3000, b"\xff", "²".encode(), "٣".encode()),
]
JOBS = b"""out = "store"  # a comment
schedule = { cron = "0 2 * * *", timezone = "UTC" }
[jobs.a]
kind = "lyapunov"
images = 'in'
mean = [0.5, 0.4, 3]
model_args = { width = 3 }
[jobs.b]
kind = "fit"
clouds = ["a.laz"]
charts = 12
"""


def read_set(path):
    listing = list_images(path)
    for archive in listing.archives:
        list(read_entries(list_archive(archive).entries))


def originals(folder):
    """Each file's name, its content, and what reads it."""
    rows = "".join(f"{x},{y},{z},{n % 3}\n" for n, (x, y, z) in enumerate(POINTS))
    (folder / "a.csv").write_text(f'Title\n"x",y,z,k\nm,m,m,\n{rows}')
    (folder / "a.pts").write_text(f"12\n{rows.replace(',', ' ')}")
    mesh = trimesh.Trimesh(POINTS, np.arange(12).reshape(4, 3), process=False)
    for name in ("a.ply", "a.obj", "a.off", "a.stl"):
        mesh.export(folder / name)
    mesh.export(folder / "text.ply", encoding="ascii")
    mesh.export(folder / "text.stl", file_type="stl_ascii")
    head = "ply\nformat {} 1.0\nelement vertex 2\nproperty list uchar int v\n"
    head += "property float x\nend_header\n"
    (folder / "lists.ply").write_bytes(
        head.format("binary_big_endian").encode() + struct.pack(">BifBf", 1, 2, 3, 0, 4)
    )
    (folder / "text-lists.ply").write_text(head.format("ascii") + "1 2 3\n0 4\n")
    for encoding in (Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED):
        PointCloud.from_xyz_points(np.tile(POINTS[:4], (3, 1))).save(
            folder / f"{encoding.value}.pcd", encoding
        )
    for name, kind in (("a.las", 1), ("b.las", 6), ("a.laz", 3), ("b.laz", 6)):
        write_las(folder / name, POINTS, "EPSG:32610", kind, height=POINTS[:, 0])
    np.save(folder / "a.npy", POINTS)
    np.save(folder / "b.npy", np.rec.fromarrays(POINTS.T, names="x,y,z"))
    np.savez(folder / "a.npz", points=POINTS, k=np.arange(12))
    geo = {"geo": json.dumps({"primary_column": "g", "columns": {"g": {"crs": None}}})}
    shapes = pa.table({"g": [struct.pack("<BI3d", 1, 1001, *p) for p in POINTS]}, metadata=geo)
    pq.write_table(shapes, folder / "geo.parquet", compression="none", store_schema=True)
    readers = {path.name: read_cloud for path in folder.iterdir()}
    readers |= dict.fromkeys(["lists.ply", "text-lists.ply"], lambda path: read_cloud(path, "x"))

    np.save(cloud := folder / "cloud.npy", POINTS)
    (folder / "labels.csv").write_text("class\n" + '"a"\nb\n' * 6)
    readers["labels.csv"] = lambda path: read_cloud(cloud, labels=path)
    (folder / "1.png").write_bytes(picture(0))
    (folder / "manifest.csv").write_text('path,label\n1.png,"a"\n2.png,b\n')
    write_parquet(folder / "images.parquet", [("a", b"1"), ("b", b"2")])
    write_tar(folder / "inner.tar", samples(2))
    with tarfile.open(folder / "a.tar", "w") as outer:
        outer.add(folder / "inner.tar", "n01.tar", filter=lambda m: m.replace(mtime=0, deep=False))
    readers |= dict.fromkeys(["manifest.csv", "images.parquet", "inner.tar", "a.tar"], read_set)
    records = '{"file_name": "1.png", "label": "a"}\n{"file_name": "2", "label": [1]}\n'
    (folder / "manifest.jsonl").write_text(records)
    with zipfile.ZipFile(folder / "a.zip", "w") as archive:
        archive.writestr(zipfile.ZipInfo("a/metadata.jsonl"), records)
        for name, method in (("a/1.png", zipfile.ZIP_DEFLATED), ("a/2.png", zipfile.ZIP_LZMA)):
            archive.writestr(zipfile.ZipInfo(name), b"image", method)
    readers |= dict.fromkeys(["manifest.jsonl", "a.zip"], read_set)
    fields = struct.pack(
        "<I4xIIiiHHI20x3I", 82, 66, 40, 2, 2, 1, 32, 3, 1023 << 20, 1023 << 10, 1023
    )
    (folder / "deep.bmp").write_bytes(b"BM" + fields + bytes(range(16)))
    readers["deep.bmp"] = read_image
    for name, mode in (("a.tif", "I;16"), ("b.tif", "P"), ("a.bmp", "1"), ("b.bmp", "RGBA")):
        Image.open(io.BytesIO(picture(0))).convert("L").convert(mode).save(folder / name)
        readers[name] = read_image
    (folder / "jobs.toml").write_bytes(JOBS)
    (folder / "classes.txt").write_text("0 cat, lynx\n1 dog\n2 eel\n")
    (folder / "classes.json").write_text('{"0": ["n1", "cat"], "1": ["n2", "dog"]}')
    readers |= dict.fromkeys(["classes.txt", "classes.json"], lambda p: ClassNames.read(str(p), 3))
    readers["jobs.toml"] = read_jobs
    return [(name, (folder / name).read_bytes(), read) for name, read in sorted(readers.items())]


def mutated(content, generator):
    data = content
    for _ in range(generator.choice([1, 1, 2, 4])):
        at = generator.randrange(min(len(data), generator.choice([400, 10**6])) or 1)
        words = list(re.finditer(rb"[\w.]+", data)) or [re.match(b"", data)]
        word, size = (
            generator.choice(words[: generator.choice([40, 10**6])]),
            generator.choice([1, 2, 4, 8]),
        )
        start, end, new = generator.choice(
            [
                (at, at + 1, generator.randbytes(1)),
                (at, at + size, generator.choice([b"\0", b"\xff", b"\x7f"]) * size),
                (at, at + generator.randrange(30), b""),
                (at, at, data[at : at + generator.randrange(60)]),
                (at, len(data), b""),
                (*word.span(), generator.choice(WORDS)),
                (*word.span(), generator.choice(words)[0]),
            ]
        )
        data = data[:start] + new + data[end:]
    return data


def fuzz(cases):
    """Counts of the outcomes, after printing each fault."""
    counts = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        files = originals(Path(folder))
        for name, _, read in files:
            read(Path(folder, name))
        room = psutil.Process().memory_info().vms + 2**30
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        signal.signal(signal.SIGPROF, lambda *_: sys.exit("more than 2 s"))
        for case in cases:
            name, content, read = files[case % len(files)]
            (path := Path(folder, f"mutated-{name}")).write_bytes(
                mutated(content, random.Random(case))
            )
            signal.setitimer(signal.ITIMER_PROF, 2)
            try:
                with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
                    counts["refused"] += 1
                    read(path)
                    counts.update(read=1, refused=-1)
            except BaseException as error:
                signal.setitimer(signal.ITIMER_PROF, 0)
                counts.update(faults=1, refused=-1)
                own = [
                    f
                    for f in traceback.extract_tb(error.__traceback__)
                    if "-packages" not in f.filename
                ]
                place = f"{os.path.relpath(own[-1].filename)}:{own[-1].lineno}"
                print(f"{case} {name} {place} {error!r}"[:240], flush=True)
            signal.setitimer(signal.ITIMER_PROF, 0)
    return counts


if __name__ == "__main__":
    count, first = map(int, [*sys.argv[1:], 0][:2])
    print(dict(outcomes := fuzz(range(first, first + count))))
    sys.exit(bool(outcomes["faults"]))
