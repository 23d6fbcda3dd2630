"""The one rule by which folders give classes, on a disk, in a tar and in a zip.

An image's class is its folder at the first level where the set's folders differ. The folders
above that level only wrap the set.
"""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from orbitlib.errors import InputError
from orbitlib.readers.images.labels import FOLDERS

_SPLIT = re.compile(r"(.*[-_ ])?(train|val|test)(?:ing|id|idation)?([-_ ]?(?:set|[-_ ].*))?\d*")
_PIECE = re.compile(r"(shard|part|chunk|batch|split|fold|data|images?)[-_ ]?\d+")
_NUMBERED = re.compile(
    r"(?!class|label)(.*[-_. ])?(shard|part|chunk|batch|split|data|images?|train|val|test)?\d+"
)
_SHARD_WORD = re.compile(
    r"(?<![a-z])(shard|part|chunk|batch|split|data|image|train|val|test)s?\d*\b"
)
_IMAGES = re.compile(r"(jpeg)?images|imgs?")
_TARGETS = re.compile(r"(mask|annotation|label|segmentation).*")
_CONTAINER = re.compile(r"(jpeg)?images?|imgs?|photos|pictures|pics|data(set)?|files|jpe?gs?|pngs?")
_OUTLINED = 8
"""How many plain folders of a level an outline keeps."""

_Path = tuple[str, ...]


@dataclass(frozen=True)
class ClassFolders:
    """Which folder of a path is the class.

    `trunk` holds the folders above the classes, and `only` is the class of a set that has just
    one. Without `are_classes`, no folder is a class.
    """

    trunk: _Path = ()
    only: str | None = None
    are_classes: bool = True

    @classmethod
    def of(cls, folders: Iterable[str | None]) -> ClassFolders:
        """From the folders that hold images."""
        paths = _split_up(folders)
        trunk = _trunk(paths)
        if not paths or any(path[len(trunk) :] for path in paths):
            return cls(trunk)
        names = (name for name in reversed(min(paths, key=len)) if not is_container(name))
        return cls(trunk, next(names, None))

    def label(self, folder: str | None) -> str | None:
        parts = folder.split("/") if folder and self.are_classes else []
        for level, part in enumerate(parts):
            if (part,) != self.trunk[level : level + 1]:
                return part
        return self.only if self.only in parts else None


def _split_up(folders: Iterable[str | None]) -> list[_Path]:
    return [tuple(folder.split("/")) for folder in sorted(filter(None, set(folders)))]


def _trunk(paths: Sequence[_Path]) -> _Path:
    trunk: _Path = ()
    while len(names := {path[len(trunk)] for path in paths if path[len(trunk) :]}) == 1:
        trunk += tuple(names)
    return trunk


def _branches(paths: Sequence[_Path]) -> dict[str, list[_Path]]:
    """The paths by their folder just below the trunk."""
    level, branches = len(_trunk(paths)), defaultdict(list)
    for path in paths:
        if path[level:]:
            branches[path[level]].append(path)
    return branches


def outline(folders: Iterable[str | None]) -> list[str]:
    """A few of an archive's folders, which can stand for all of them in this module's functions."""
    paths = sorted(_split_up(folders), key=len)
    branches = _branches(paths)
    patterns = (_SPLIT, _PIECE, _IMAGES, _TARGETS)
    suspect = [name for name in branches if any(p.fullmatch(name.lower()) for p in patterns)]
    undivided_last = sorted(branches, key=lambda name: (not _branches(branches[name]), name))
    kept = [*paths[:1], *paths[-1:]]
    for name in (*suspect, *undivided_last[:_OUTLINED]):
        inner = sorted(_branches(branches[name]).values())[:_OUTLINED]
        kept += [branches[name][-1], *(own[-1] for own in inner)]
    return sorted({"/".join(path) for path in kept})


def require_classes(folders: Iterable[str | None], where: str) -> None:
    """Refuse a set whose folders are no classes, or leave open which level holds them.

    If just one folder divides into several, it may be the set, and `docs/logo.png` beside it a
    stray. It is a class if the others repeat its folders, as `ash/2024` repeats `elm/2024`.
    """
    folders = set(folders)
    refuse_splits(folders, where)
    paths = _split_up(folders)
    trunk, branches = _trunk(paths), _branches(paths)
    divided = [name for name, own in branches.items() if _branches(own)]
    if len(divided) != 1:
        return
    level = len(trunk) + 1
    below = {name: {path[level : level + 1] for path in own} for name, own in branches.items()}
    if strays := [name for name in branches if not (below[name] & below[divided[0]]) - {()}]:
        inner = posixpath.join(where, *trunk, divided[0])
        raise InputError(
            f"{posixpath.join(where, *trunk, strays[0])} holds images beside {inner}, whose own "
            f"folders ({', '.join(list(_branches(branches[divided[0]]))[:6])}) may be the classes. "
            f"If they are, give {inner}; if {strays[0]} and {divided[0]} are classes, pass "
            f"--label-column {FOLDERS}."
        )


def refuse_splits(folders: Iterable[str | None], where: str) -> None:
    """Refuse a set whose folders divide it into splits, parts, or images and their masks."""
    paths = _split_up(folders)
    trunk, branches = _trunk(paths), _branches(paths)
    nested = [name for name, own in branches.items() if max(map(len, own)) > len(trunk) + 1]
    images = [name for name in branches if _IMAGES.fullmatch(name.lower())]
    has_targets = any(_TARGETS.fullmatch(name.lower()) for name in branches)
    if (splits := _splits(branches)) and (len(splits) == len(branches) or _splits(nested)):
        kind, names = "splits", sorted(splits, key=lambda name: "train" not in name.lower())
    elif images and (images[0] in nested or has_targets):
        kind, names = "kinds of file", sorted(branches, key=lambda name: name not in images)
    elif nested and all(_PIECE.fullmatch(name.lower()) for name in branches):
        kind, names = "parts", sorted(branches)
    else:
        return
    raise InputError(
        f"{posixpath.join(where, *trunk)} holds {kind} ({', '.join(names[:6])}), not classes. Give "
        f"one of them, such as {posixpath.join(where, *trunk, names[0])}; if they are classes, "
        f"pass --label-column {FOLDERS}."
    )


def _splits(names: Iterable[str]) -> list[str]:
    """Names that differ in the split alone, as `seg_train` and `seg_test` do. One is no split."""
    families: dict[tuple[str | None, ...], dict[str, str]] = defaultdict(dict)
    for name in sorted(names):
        if found := _SPLIT.fullmatch(name.lower()):
            families[found[1], found[3]][name] = found[2]
    return [name for kinds in families.values() if len({*kinds.values()}) > 1 for name in kinds]


def are_other_splits(first: str, second: str) -> bool:
    """Whether two names are those of different splits, as `train` and `test_images` are."""
    found = [_SPLIT.fullmatch(name.lower()) for name in (first, second)]
    return len({each[2] for each in found if each}) == 2


def _is_split(name: str) -> bool:
    found = _SPLIT.fullmatch(name.lower())
    return found is not None and not (found[1] or found[3])


def is_container(name: str) -> bool:
    """Whether a folder's name says only that it holds data, as `images` and `val2017` do."""
    words = re.findall("[a-z]+", name.lower())
    return _is_split(name) or any(map(_CONTAINER.fullmatch, words))


def stem_of(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def is_numbered(path: str) -> bool:
    """Whether an archive's name ends in a number, as a shard's does."""
    return _NUMBERED.fullmatch(stem_of(path).lower()) is not None


def archive_folders(paths: Sequence[str]) -> list[str]:
    """The folder that each archive stands for. A shard's or a split's name is no part of it.

    `boeing-737.tar` is a class. Numbered archives are shards if they are called so, are padded
    with zeros, or count up by one with no other name among them.
    """
    stems = [stem_of(path).lower() for path in paths]
    series = defaultdict(list)
    for path, stem in zip(paths, stems, strict=True):
        if is_numbered(path):
            series[re.sub(r"\d+", "#", stem)].append(stem)
    shards: set[str] = set()
    are_all_numbered = all(map(is_numbered, paths))
    for pattern, members in series.items():
        numbers = {int(re.findall(r"\d+", stem)[-1][-18:]) for stem in members}
        if (
            _SHARD_WORD.search(pattern.replace("_", "-"))
            or not any(map(str.isalpha, pattern))
            or any(re.search(r"(?<!\d)0", stem) for stem in members)
            or (are_all_numbered and any(number + 1 in numbers for number in numbers))
        ):
            shards.update(members)
    others = set(stems) - shards
    nameless = set(stems) if all(map(_is_split, others)) else shards
    return [
        posixpath.dirname(path) if stem in nameless else posixpath.splitext(path)[0]
        for path, stem in zip(paths, stems, strict=True)
    ]
