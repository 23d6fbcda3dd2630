"""WebDataset shards: plain tar files in which a sample's members share a name up to its dot."""

from __future__ import annotations

import json
import posixpath
import tarfile
from collections.abc import Iterable, Iterator

from orbitlib.readers.image_sets.entries import Entry, Listing, Reject, has_image_name, is_hidden

_LABEL_SUFFIXES = ("cls", "label", "json")
_LABEL_KEYS = ("label", "cls", "class")


def list_images(archive: Entry) -> Listing:
    """The label is the sample's `.cls`, or `label` in its `.json`, or else its first folder."""
    listing = Listing()
    images: dict[str, tarfile.TarInfo] = {}
    labels: dict[str, dict[str, str | None]] = {}
    with archive.file.open() as source:
        try:
            with tarfile.open(fileobj=source, mode="r:", errors="backslashreplace") as tar:
                for member in tar:
                    name = posixpath.normpath(member.name).lstrip("/")
                    if member.offset_data + member.size > archive.size:
                        raise tarfile.ReadError
                    if member.isdir() or is_hidden(name):
                        continue
                    key, suffix = _sample(name)
                    if has_image_name(name):
                        images[name] = member
                    elif suffix in _LABEL_SUFFIXES and member.isreg() and member.size < 2**20:
                        content = source.read_at(member.size, member.offset_data)
                        labels.setdefault(key, {})[suffix] = _label(suffix, content)
                # tarfile takes a cut or damaged header for the end of the archive.
                if source.read_at(512, min(tar.offset, archive.size)) != bytes(512):
                    raise tarfile.ReadError
        except tarfile.TarError:
            reason = f"corrupt or truncated: the archive breaks off after {len(images)} images"
            listing.rejects.append(Reject(archive.path, reason))
    for name, member in images.items():
        path = f"{archive.path}#{name}"
        if not member.isreg():
            listing.rejects.append(Reject(path, "unreadable: a link inside an archive"))
            continue
        found = labels.get(_sample(name)[0], {})
        folder = name.partition("/")[0] if "/" in name else archive.label
        label = next((found[suffix] for suffix in _LABEL_SUFFIXES if found.get(suffix)), folder)
        listing.add(
            Entry(path, label, archive.stamp, archive.file, member.size, member.offset_data)
        )
    return listing


def _sample(name: str) -> tuple[str, str]:
    folder, base = posixpath.split(name)
    return posixpath.join(folder, base.partition(".")[0]), base.rpartition(".")[2].lower()


def _label(suffix: str, content: bytes) -> str | None:
    try:
        text = content.decode("utf-8-sig")
        if suffix != "json":
            return text.strip("\r\n")
        record = json.loads(text)
    except ValueError:
        return None
    values = [record.get(key) for key in _LABEL_KEYS] if isinstance(record, dict) else []
    return next((str(value) for value in values if value is not None), None)


def read_images(entries: Iterable[Entry]) -> Iterator[bytes]:
    """The bytes of entries that are all in one archive."""
    entries = list(entries)
    with entries[0].file.open() as source:
        for entry in entries:
            yield source.read_at(entry.size, entry.offset)
