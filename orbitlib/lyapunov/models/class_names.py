"""Which of a classifier's outputs each label of a data set means."""

from __future__ import annotations

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from orbitlib.errors import InputError
from orbitlib.files.locations import Location

_MOST_BYTES = 32 * 2**20
_SYNSET = re.compile(r"n\d{8}")
_NUMBER_FIRST = re.compile(r"(?P<output>\d{1,9})\s*[\s,;:]\s*(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.+?)\s*[\t,;:]\s*(?P<output>\d{1,9})")


@dataclass(frozen=True)
class ClassNames:
    """`names` pairs an output with a name for it. The first of an output's names is its own."""

    names: tuple[tuple[int, str], ...]

    @classmethod
    def read(cls, source: str, outputs: int) -> ClassNames:
        """From a text or JSON file, or "imagenet", for a model with that many outputs."""
        names, is_list = _imagenet() if source == "imagenet" else _file(Location.of(source))
        last = max((output for output, _ in names), default=-1)
        if last >= outputs or last < 0 or (is_list and last + 1 != outputs):
            raise InputError(
                f"{source} names {last + 1:,} classes, but the model has {outputs:,} outputs. Give "
                "one name for each, in their order and counted from 0, without a heading."
            )
        return cls(tuple(names))

    @cached_property
    def _outputs(self) -> dict[tuple[bool, str], set[int]]:
        found = defaultdict(set)
        for output, name in self.names:
            found[True, name].add(output)
            found[False, _normalised_name(name)].add(output)
        return dict(found)

    @cached_property
    def _spellings(self) -> dict[int, list[str]]:
        found = defaultdict(list)
        for output, name in self.names:
            found[output].append(name)
        return dict(found)

    def outputs_of(self, label: str | None) -> set[int]:
        """Empty if the label is unknown; several for a name such as ImageNet's "crane"."""
        keys = [] if label is None else [(True, label), (False, _normalised_name(label))]
        return next((self._outputs[key] for key in keys if key in self._outputs), set())

    def label_outputs(self, label: str | None) -> list[int] | None:
        """`outputs_of` as the store has it."""
        return sorted(self.outputs_of(label)) or None

    def name_of(self, output: int, like: str | None) -> str | None:
        """The output's name, spelt as the label `like` is: a synset's id, a number or words."""
        if like and output in self.outputs_of(like):
            return like
        names = self._spellings.get(output, [])
        alike = (name for name in names if _spelling(name) == _spelling(like or ""))
        return next(alike, names[0] if names else None)

    def with_correctness(self, rows: pa.Table) -> pa.Table:
        """The rows, with `predicted_label` and `correct`."""
        pairs = list(zip(rows["label"].to_pylist(), rows["predicted"].to_pylist(), strict=True))
        names = {(label, output): self.name_of(output, label) for label, output in set(pairs)}
        right = {label: self.outputs_of(label) for label, _ in names}
        correct = [output in right[label] if right[label] else None for label, output in pairs]
        rows = rows.append_column("predicted_label", pa.array(map(names.get, pairs), pa.string()))
        return rows.append_column("correct", pa.array(correct, pa.bool_()))


def _normalised_name(name: str) -> str:
    """macOS writes a folder's accents as separate characters."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _spelling(name: str) -> tuple[bool, bool]:
    return bool(_SYNSET.fullmatch(name)), name.isdigit()


def _imagenet() -> tuple[list[tuple[int, str]], bool]:
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    lines = (f"{synset} {info.label_name_to_description(synset)}" for synset in info.label_names())
    return [*_with_synonyms(enumerate(lines)), *((n, str(n)) for n in range(1000))], True


def _with_synonyms(names: Iterable[tuple[int, str]]) -> list[tuple[int, str]]:
    """A line such as `n01440764 tench, Tinca tinca` gives each of its names, and the whole."""
    found = []
    for output, name in names:
        synset, _, words = name.partition(" ")
        is_wordnet = _SYNSET.fullmatch(synset) and words
        spellings = [*words.split(", "), words, synset] if is_wordnet else [name, *name.split(", ")]
        found += [(output, spelling.strip()) for spelling in dict.fromkeys(spellings)]
    return found


def _file(file: Location) -> tuple[list[tuple[int, str]], bool]:
    if not (info := file.info()).is_file or info.size > _MOST_BYTES:
        raise InputError(
            f"{file}: no such file, or over 32 MiB. Give --classes a list, or imagenet."
        )
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{file}: not UTF-8 text. Save it as UTF-8.") from None
    if file.suffix == ".json":
        try:
            return _from_json(json.loads(text))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(
                f"{file}: not a JSON list of names, nor a map between names and outputs ({error})."
            ) from None
    lines = [line.strip() for line in re.split(r"\r\n|\r|\n", text.strip())]
    for form in (_NUMBER_FIRST, _NUMBER_LAST):
        found = [form.fullmatch(line) for line in lines if line]
        if found[1:] and all(found[1:]):  # the first line may be a heading
            pairs = ((int(m["output"]), m["name"].strip("\"',")) for m in found if m)
            return _with_synonyms(pairs), False
    return _with_synonyms(enumerate(line.strip('"') for line in lines if line)), True


def _from_json(value: Any) -> tuple[list[tuple[int, str]], bool]:
    if isinstance(value, dict):
        keys = ("id2label", "class_to_idx", "classes", "names", "labels")
        value = next((value[k] for k in keys if isinstance(value.get(k), dict | list)), value)
    if isinstance(value, list):
        pairs: Iterable[tuple[Any, Any]] = enumerate(value)
    elif all(isinstance(output, int) for output in value.values()):
        pairs = ((output, name) for name, output in value.items())
    else:
        pairs = value.items()
    names = [
        (int(n), str(x)) for n, xs in pairs for x in (xs[::-1] if isinstance(xs, list) else [xs])
    ]
    if any(output < 0 for output, _ in names):
        raise ValueError("an output is negative")
    return _with_synonyms(names), isinstance(value, list)
