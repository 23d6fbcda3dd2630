"""Labels in a small file beside each image, as WebDataset has them: `a.jpg` and `a.cls`."""

from __future__ import annotations

import itertools
import json
import posixpath
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from orbitlib.errors import InputError
from orbitlib.readers.images.entries import LABEL_NAMES, File, Tree, has_image_name, label_text
from orbitlib.readers.images.labels import SIDECARS, LabelChoice

_SUFFIXES = (".cls", ".label", ".json")
_MOST_BYTES = 2**20


def is_sidecar(file: File, choice: LabelChoice) -> bool:
    """Whether the file could hold an image's label. A named column can only be a JSON key."""
    has_suffix = file.name.lower().endswith(".json" if choice.column else _SUFFIXES)
    return choice.source in (None, SIDECARS) and has_suffix and file.size < _MOST_BYTES


def read_label(name: str, content: bytes, key: str | None) -> str | None:
    if not name.lower().endswith(".json"):
        try:
            return content.decode("utf-8-sig").strip()
        except ValueError:
            return None
    values = map(_record(content).get, [key] if key else LABEL_NAMES)
    return label_text(next((value for value in values if value is not None), None))


def _record(content: bytes) -> dict[str, Any]:
    """A JSON object, or an empty one for any other content."""
    try:
        record = json.loads(content.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return {}
    return record if isinstance(record, dict) else {}


def read_sidecars(tree: Tree, choice: LabelChoice, threads: int) -> dict[int, list[File]]:
    """For each image's place among the files, its sidecars that hold a label, the best first."""
    places = [place for place, file in enumerate(tree.files) if is_sidecar(file, choice)]
    pairs = _pair_up([file.name for file in tree.files], places)

    def read(place: int) -> File:
        if (file := tree.files[place]).label is not None:
            return file
        return file._replace(label=read_label(file.name, tree.read(file), choice.column))

    paired = sorted({place for own in pairs.values() for place in own})
    with ThreadPoolExecutor(threads) as pool:
        files = dict(zip(paired, (pool.map if threads > 1 else map)(read, paired), strict=True))
    found = {image: [files[n] for n in own if files[n].label] for image, own in pairs.items()}
    return {image: own for image, own in found.items() if own}


def require_key(tree: Tree, choice: LabelChoice) -> None:
    """Refuse a key that the JSON sidecars lack, so that a typo does not fall back on folders."""
    stems = {posixpath.splitext(f.name)[0] for f in tree.files if has_image_name(f.name)}
    sidecars = (f for f in tree.files if is_sidecar(f, choice) and f.name[: -len(".json")] in stems)
    if (file := next(sidecars, None)) and choice.column not in (keys := _record(tree.read(file))):
        raise InputError(
            f'{posixpath.join(tree.where, file.name)}: no key "{choice.column}"; it has '
            f"{ascii(list(keys))[:200]}. Pass one of those to --label-column."
        )


def _pair_up(names: Sequence[str], sidecars: Sequence[int]) -> dict[int, list[int]]:
    """For the place of each image in `names`, the places of its sidecars, the best first.

    WebDataset ends a sample's name at the first dot, as in `a.left.jpg` and `a.cls`. But people
    also write `img.001.jpg` and `img.001.cls`, so the longest name in common decides.
    """
    found: dict[int, list[int]] = defaultdict(list)
    if not sidecars:
        return found
    stems = [posixpath.splitext(name)[0] for name in names]
    twins = defaultdict(list)
    for place, name in enumerate(names):
        if has_image_name(name):
            twins[name].append(place)
    pictured = {stems[places[0]] for places in twins.values()}
    changes = (a != b for a, b in itertools.pairwise(["", *stems]))
    runs = list(itertools.accumulate(changes))
    for suffix in _SUFFIXES:
        exact, loose = defaultdict(list), defaultdict(list)
        for place in sidecars:
            if names[place].lower().endswith(suffix):
                exact[stems[place]].append(place)
                if stems[place] not in pictured:
                    loose[_sample_names(stems[place])[-1]].append(place)
        for places in twins.values() if exact else ():
            samples = _sample_names(stems[places[0]])
            owners = next((exact[name] for name in samples if name in exact), loose[samples[-1]])
            for turn, place in enumerate(places):
                # A repeated name takes the label of the same turn, or else one that lies beside it.
                beside = (owner for owner in owners if runs[owner] == runs[place])
                owner = owners[turn] if len(owners) == len(places) else next(beside, None)
                if owner is not None:
                    found[place].append(owner)
    return found


def _sample_names(stem: str) -> list[str]:
    """The names that a file's sample may have, the longest first: `v1.0/a.b`, then `v1.0/a`."""
    folder, base = posixpath.split(stem)
    parts = base.split(".")
    return [posixpath.join(folder, ".".join(parts[:n])) for n in range(len(parts), 0, -1)]
