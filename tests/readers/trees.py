"""Trees of files in each form, and the labels that they are given."""

import io
import tarfile
import zipfile
from pathlib import Path

import pytest

from orbitlib import InputError
from orbitlib.files.locations import Location
from orbitlib.readers.images.entries import EntryTable
from orbitlib.readers.images.fetching import read_entries
from orbitlib.readers.images.listing import list_images
from orbitlib.store.reuse.image_index import Index, partition


def tar(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED, file=None):
    with zipfile.ZipFile(file := file or io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def written(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def laid_out(root, form, files):
    if form == "folder":
        return written(root / "set", files)
    return written(root, {f"set.{form}": (tar if form == "tar" else zipped)(files)}) / f"set.{form}"


def images(*names):
    """Each image's content is its name."""
    return {name: name.encode() for name in names}


def run_entries(source, label_column=None):
    """The entries and rejects that a run would have."""
    index = Index(Location.of(Path(__file__).with_name("no index")), label_column)
    parts, rejects = partition(list_images(source, label_column), index, None, 0, save=False)
    pieces = [piece for part in parts for piece in part.read()]
    entries = [e for table, _ in pieces for e in EntryTable(table) if e.is_meant_as_image]
    return entries, rejects + [reject for _, own in pieces for reject in own]


def labels(source, label_column=None):
    entries, _ = run_entries(source, label_column)
    found = {c.decode(): e.label for e, c in zip(entries, read_entries(entries), strict=True)}
    assert len(found) == len(entries)
    return found


def refusal(source, label_column=None):
    with pytest.raises(InputError) as raised:
        labels(source, label_column)
    assert "\n" not in str(raised.value)
    return str(raised.value)
