"""Zips as programs write them, whole and damaged."""

import io
import random
import zipfile

import pytest

from orbitlib import InputError
from orbitlib.readers.images.fetching import read_entries
from tests.readers.trees import labels, run_entries, written, zipped


class Pipe(io.BytesIO):
    """Written to this, a zip has each checksum after its data."""

    def seek(self, *_):
        raise OSError


@pytest.mark.parametrize("stream", [io.BytesIO, Pipe])
@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_a_zip_gives_the_bytes_that_were_put_in(tmp_path, stream, method):
    draw = random.Random(0)
    files = {f"{n}.jpg": draw.randbytes(n * 9000) + bytes(n * 9000) for n in range(12)}
    source = written(tmp_path, {"a.zip": zipped(files, method, stream())}) / "a.zip"
    entries, _ = run_entries(source)
    assert list(read_entries(entries)) == list(files.values())
    assert list(read_entries(entries[7:2:-4])) == [files["7.jpg"], files["3.jpg"]]


def test_names_as_macos_and_powershell_write_them(tmp_path):
    content = zipped({"cafXX\\1.jpg": b"1", "elm\\2.jpg": b"2"}).replace(b"XX", "é".encode())
    assert labels(written(tmp_path, {"a.zip": content}) / "a.zip") == {"1": "café", "2": "elm"}


def test_damage_in_a_zip_is_named(tmp_path):
    content = zipped({"1.jpg": b"first image", "2.jpg": b"second image"}, zipfile.ZIP_STORED)
    written(tmp_path, {"cut.zip": content[:-30], "bit.zip": content.replace(b"first", b"fjrst")})
    assert "truncated" in run_entries(tmp_path / "cut.zip")[1][0].reason
    first, second = run_entries(tmp_path / "bit.zip")[0]
    assert list(read_entries([second])) == [b"second image"]
    with pytest.raises(InputError, match="CRC"):
        list(read_entries([first]))
