"""What a training script saved beside its weights about the input and the architecture."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from orbitlib.lyapunov.models.preprocessing import Preprocessing

Settings = Mapping[str, Any]
"""By their dotted paths. Each is text, a truth value, a number, or a short tuple of numbers."""

_FOR_EVALUATION = "(?:(?:val|eval|test)_)?"
_SIZE = rf"(img|image|im|input|{_FOR_EVALUATION}crop)_?(size|res|resolution)|imgsz"
_INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "box", "hamming", "lanczos")


def _called(settings: Settings, name: str) -> dict[str, Any]:
    return {p: v for p, v in settings.items() if re.fullmatch(name, p.rpartition(".")[2].lower())}


def _numbers(settings: Settings, name: str, low: float, high: float) -> dict[str, Any]:
    """Each as a tuple. Of three sizes, the first counts the colours."""
    found = {p: v if isinstance(v, tuple) else (v,) for p, v in _called(settings, name).items()}
    found = {path: values[-2:] if high > 1 else values for path, values in found.items()}
    return {
        path: values
        for path, values in found.items()
        if all(type(v) in (int, float) and low <= v <= high for v in values)
    }


def _for_evaluation(found: dict[str, Any]) -> dict[str, Any]:
    """A script that has a setting twice says which one is for evaluation."""
    marked = r"(?<![a-z])(val|valid|validation|eval|test)(?![a-z])"
    return {path: v for path, v in found.items() if re.search(marked, path.lower())} or found


def as_saved(own: Preprocessing, settings: Settings, file: str) -> Preprocessing:
    """With the saved size, resize or crop share, interpolation, mean and deviation."""
    mean, std = (
        [
            v
            for v in _numbers(settings, f"((img|image|norm|pixel|data)_)?{n}", 0, 1).values()
            if v[2:]
        ]
        for n in ("mean", "std")
    )
    if mean and std and not own.replaces_normaliser and any(own.mean):
        own = own.overridden(None, mean[-1], std[-1])

    methods = _called(settings, f"{_FOR_EVALUATION}interpolation")
    methods = {path: (str(method).lower(),) for path, method in methods.items()}
    kinds = [
        _numbers(settings, _SIZE, 8, 2048),
        _numbers(settings, f"{_FOR_EVALUATION}resize(_size)?", 8, 4096),
        _numbers(settings, f"{_FOR_EVALUATION}crop_(pct|ratio|fraction)", 0.1, 1),
        {path: method for path, method in methods.items() if method[0] in _INTERPOLATIONS},
    ]
    kinds = list(map(_for_evaluation, kinds))
    choices = [{value for values in kind.values() for value in values} for kind in kinds]
    size, shorter, share, method = (next(iter(values), None) for values in choices)
    size = int(size or own.size)
    unclear = [kind for kind, values in zip(kinds, choices, strict=True) if len(values) > 1]
    # A resize to two sides, or to less than the crop, is no resize of the shorter side.
    if shorter and (shorter < size or any(sides[1:] for sides in kinds[1].values())):
        unclear.append(kinds[1])
    if unclear:
        shown = (f"{path} = {'×'.join(map(str, values))}" for path, values in unclear[0].items())
        return replace(own, why_no_size=f"{file} records {' and '.join(shown)}")
    if share := size / (shorter + 1e-6) if shorter else share:  # the libraries round it down
        own = replace(own, assumption="")
    changes = {k: v for k, v in (("share", share), ("interpolation", method)) if v}
    if changes and own.recipe and own.recipe.varied:
        own = replace(own, recipe=own.recipe.varied(own.size, **changes))
    return own.overridden(size, None, None) if size != own.size else own


def timm_arguments(settings: Settings) -> dict[str, Any]:
    """Those that timm's training script gave the model. No tensor need betray them."""
    found = {"global_pool": settings["args.gp"]} if settings.get("args.gp") else {}
    for path, value in settings.items():
        if name := re.fullmatch(r"args\.model_kwargs\.(\w+)", path):
            found[name[1]] = value
    return {k: v for k, v in found.items() if not re.search("pretrained|checkpoint|_dir", k)}
