"""Files by glob pattern, on any storage."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase

from pyarrow import fs

from orbitlib.files.locations import Location

_WILDCARD = re.compile(r"[*?\[]")
# What file servers and desktops keep for themselves: thumbnails, deleted files and snapshots.
_SYSTEM_FOLDERS = {
    *("__macosx", "@eadir", "@__thumb", "@recycle", "@recently-snapshot", "@transcode"),
    *("#recycle", "#snapshot", "~snapshot", "$recycle.bin", "system volume information"),
    *("lost+found", "network trash folder"),
}


def is_hidden(path: str) -> bool:
    return any(part.startswith(".") or part in _SYSTEM_FOLDERS for part in path.lower().split("/"))


def is_pattern(path: Location) -> bool:
    return bool(_WILDCARD.search(path.path)) and not path.exists()


def fixed_folder(pattern: Location) -> Location:
    """The last folder that the pattern names outright."""
    while is_pattern(pattern):
        pattern = pattern.parent
    return pattern


def matching(pattern: Location) -> list[fs.FileInfo]:
    """The files and folders, in order of path. `**` stands for any number of folders."""
    root = fixed_folder(pattern)
    parts = pattern.path.removeprefix(root.path).lstrip("/").split("/")
    return sorted(_matches(root, parts), key=lambda info: info.path)


def visible_below(folder: Location) -> list[fs.FileInfo]:
    """Everything but the hidden files, and the `_temporary` ones that Spark and others leave."""
    return [
        info
        for info in folder.entries(recursive=True)
        if not is_hidden(below := info.path.removeprefix(folder.path)) and "/_" not in f"/{below}"
    ]


def _matches(folder: Location, parts: list[str]) -> list[fs.FileInfo]:
    part, *rest = parts
    literal = (folder / part).info()
    if literal.type != fs.FileType.NotFound:
        hits = [literal]
    elif part == "**":
        hits = [folder.info(), *visible_below(folder)]
    else:
        hits = [
            info
            for info in folder.entries()
            if fnmatchcase(info.base_name, part)
            and (not is_hidden(info.base_name) or part[0] == ".")
        ]
    if not rest:
        return hits
    folders = [folder.at(hit.path) for hit in hits if hit.type == fs.FileType.Directory]
    return [info for inner in folders for info in _matches(inner, rest)]
