"""From files, folders and glob patterns to the list of a cloud's files."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass

from pyarrow import fs

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.files.patterns import is_pattern, matching, visible_below
from orbitlib.readers.clouds.formats import FORMATS
from orbitlib.readers.clouds.table import naming

_KNOWN = ", ".join(FORMATS)
_BY_PRODUCTS = (".asc", ".stl", ".e57")
"""Formats that a folder or pattern gives only if it has no other: they are often conversions."""


@dataclass(frozen=True)
class CloudFile:
    location: Location
    name: str
    """The path below the folder that all of the cloud's files share."""
    size: int
    mtime_ns: int

    @classmethod
    def at(cls, location: Location) -> CloudFile:
        with naming(location):
            info = location.info()
        if not info.is_file:
            raise InputError(f"{location}: no such file. Check the path.")
        return cls(location, location.name, info.size, info.mtime_ns or 0)

    def require_content(self) -> None:
        if not self.size:
            raise InputError(f"{self.location}: the file is empty. Export it again.")

    def require_unchanged(self) -> None:
        now = CloudFile.at(self.location)
        if (now.size, now.mtime_ns) != (self.size, self.mtime_ns):
            raise InputError(
                f"{self.location}: changed while it was in use. Run again once it is complete."
            )


def list_files(sources: Sequence[Location], labels: Location | None) -> tuple[CloudFile, ...]:
    """Each file once, in the order of `sources`, and by path within a folder or pattern."""
    found: dict[Location, fs.FileInfo] = {}
    for source in sources:
        with naming(source):
            found |= {source.at(info.path): info for info in _expand(source, labels)}
    if not found:
        raise InputError("No point cloud was given. Pass a file, a folder or a glob pattern.")
    names = _names(list(found))
    return tuple(
        CloudFile(location, name, info.size, info.mtime_ns or 0)
        for (location, info), name in zip(found.items(), names, strict=True)
    )


def _names(locations: list[Location]) -> list[str]:
    if len({(location.storage, location.options) for location in locations}) > 1:
        return [str(location) for location in locations]
    shared = posixpath.commonpath([location.parent.path for location in locations])
    return [location.path.removeprefix(shared).lstrip("/") for location in locations]


def _expand(source: Location, labels: Location | None) -> list[fs.FileInfo]:
    def is_cloud(info: fs.FileInfo) -> bool:
        location = source.at(info.path)
        return info.is_file and location.suffix in FORMATS and location != labels

    info = source.info()
    if info.is_file:
        if source.suffix not in FORMATS:
            raise InputError(f"{source}: unknown kind of file. Use one of {_KNOWN}.")
        return [info]
    if info.type == fs.FileType.Directory:
        files = _preferred(list(filter(is_cloud, visible_below(source))))
        _require_one_format(source, {source.at(file.path).suffix for file in files})
    elif is_pattern(source):
        files = []
        for match in matching(source):
            files += filter(
                is_cloud, [match] if match.is_file else visible_below(source.at(match.path))
            )
        files = _preferred(files)
    else:
        raise InputError(f"{source}: no such file or folder. Check the path.")
    if not files:
        raise InputError(f"{source}: no point cloud found. Its files must end in one of {_KNOWN}.")
    return files


def _preferred(files: list[fs.FileInfo]) -> list[fs.FileInfo]:
    return [file for file in files if not file.path.lower().endswith(_BY_PRODUCTS)] or files


def _require_one_format(folder: Location, suffixes: set[str]) -> None:
    """Refuse a folder of mixed formats, lest a README.txt or an export become points."""
    if len({".las" if suffix == ".laz" else suffix for suffix in suffixes}) > 1:
        raise InputError(
            f"{folder}: holds several kinds of file ({', '.join(sorted(suffixes))}). "
            f"Choose with a pattern such as '{folder / ('**/*' + min(suffixes))}'."
        )
