"""What the headings of columns say of a map's axes: which is east, north and up."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

from orbitlib.elevation import crs

_UNIT = re.compile(r"\s*[(\[].*[)\]]$")
_SYNONYMS = {
    "easting": "east eastings rechtswert ostwert ost",
    "northing": "north northings hochwert nordwert nord",
    "longitude": "lon long lng",
    "latitude": "lat",
    "elevation": "elev ele level rl höhe hoehe",
    "altitude": "alt",
    "height": "hgt ht",
    "depth": "tiefe",
    "m": "meter meters metre metres",
    "ft": "foot feet",
}
_MEANINGS = {word: meaning for meaning, words in _SYNONYMS.items() for word in words.split()}
_QUALIFIERS = re.compile(
    r"m|ft|us|usft|ftus|deg|degrees|dd|decimal|gps|gnss|utm|wgs|wgs84|point|pos|position|coord\w*"
    r"|local|grid|ortho|orthometric|ellipsoid|ellipsoidal|msl|ground|water"
)
_PLANS = (("x", "y"), ("easting", "northing"), ("e", "n"), ("longitude", "latitude"))
_HEIGHTS = ("z", "elevation", "height", "altitude", "h", "depth")


def key_of(name: str) -> str:
    """A name as a person would compare it: `X (m)` is `x`."""
    return _UNIT.sub("", unicodedata.normalize("NFC", name).strip()).casefold() or name


def brackets_of(name: str) -> list[str]:
    """The `(m)` of `X (m)`, if it has such."""
    return _UNIT.findall(name)


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", unicodedata.normalize("NFC", name))
    return [_MEANINGS.get(word, word) for word in re.findall(r"[^\W_]+", spaced.casefold())]


@lru_cache(maxsize=4096)
def meaning_of(name: str) -> str:
    """A heading in one spelling, without its unit: `GPS_Lat (deg)` is `latitude`."""
    words = _words(_UNIT.sub("", name.strip()).rstrip(".").rpartition(".")[2])
    return " ".join(word for word in words if not _QUALIFIERS.fullmatch(word))


def unit_of(name: str) -> crs.Unit | None:
    """The unit that a heading ends in, as `Elevation (ft)` and `z_m` do."""
    words = _words(name)[1:]
    if {"usft", "ftus"} & set(words) or {"us", "ft"} <= set(words):
        return crs.US_FOOT
    return {"m": crs.METRE, "ft": crs.FOOT}.get(words[-1]) if words else None


def headed_axes(names: Sequence[str]) -> list[int]:
    """Which of the names are headed as east, north and perhaps up. Empty without the first two."""
    meanings = list(map(meaning_of, names))
    plan = next((pair for pair in _PLANS if set(pair) <= set(meanings)), None)
    if plan is None:
        return []
    heights = [height for height in _HEIGHTS if height in meanings][:1]
    # `x` itself comes before `gps_x`.
    plainest = sorted(range(len(names)), key=lambda place: len(key_of(names[place])))
    return [next(n for n in plainest if meanings[n] == axis) for axis in (*plan, *heights)]


def in_map_order(names: Sequence[str]) -> list[str]:
    """East, north and up, if the names are headed so and have no others. Otherwise as they are."""
    axes = spatial_axes(names, [1] * len(names))
    is_graph = sorted(map(key_of, names)) == ["x", "y"]
    return [names[axis] for axis in axes] if len(axes) == len(names) and not is_graph else [*names]


def spatial_axes(names: Sequence[str], widths: Sequence[int]) -> list[int]:
    """Where east, north and any up are among the coordinates: by their names, or else in order."""
    starts, axes = [0, *accumulate(widths)], headed_axes(names)
    if not axes:
        return list(range(starts[-1])) if starts[-1] in (2, 3) and not has_letters(names) else []
    if len(axes) == 2 and starts[-1] == 3 and not has_letters(names):
        axes += {0, 1, 2} - set(axes)
    return [starts[axis] for axis in axes]


def has_letters(names: Sequence[str]) -> bool:
    """Whether any is called x, y or z."""
    return any(key_of(name).rpartition(".")[2] in ("x", "y", "z") for name in names)
