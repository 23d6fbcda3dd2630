"""The kinds of value that settings have, and how each is read from a flag or a jobs file."""

from __future__ import annotations

import json
import posixpath
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from orbitlib.locations import Location
from orbitlib.store.layout import JOB_NAME


def _absolute(path: str, info: ValidationInfo) -> str:
    """Relative paths start at the jobs file's folder, or else at the working directory."""
    if not path:
        raise ValueError("the path is empty")
    base: Location | None = (info.context or {}).get("base")
    if base is None or "://" in path or path.startswith(("/", "~")):
        return str(Location.of(path))
    return str(base.at(posixpath.normpath((base / path).path)))


def _job_name(name: str) -> str:
    if not re.fullmatch(JOB_NAME, name) or len(name) > 100:
        raise ValueError(
            f'"{name}" cannot name a job. Use up to 100 lower-case letters, digits, - and _, '
            "beginning with a letter"
        )
    return name


def listed(value: Any) -> Any:
    """A list may also be written as one text with commas, as on the command line."""
    values = value if isinstance(value, list | tuple) else [value]
    return [part for v in values for part in (v.split(",") if isinstance(v, str) else [v])]


def per_channel(value: Any) -> Any:
    values = listed(value)
    if len(values) not in (1, 3):
        raise ValueError("give one number, or one each for red, green and blue")
    return values * (3 // len(values))


def model_name(name: str, info: ValidationInfo) -> str:
    """A factory's file, and a folder after `hf/`, are paths like any other."""
    file, _, factory = name.rpartition(":")
    if file.endswith(".py"):
        return f"{_absolute(file, info)}:{factory}"
    if name.startswith("hf/") and name[3:] and Location.of(_absolute(name[3:], info)).is_folder():
        return f"hf/{_absolute(name[3:], info)}"
    return name


def factory_arguments(given: Any) -> Any:
    """Flags give `NAME=VALUE`, where a value is JSON or else text; or one JSON object."""
    found: dict[str, Any] = {}
    for word in [given] if isinstance(given, str) else given if isinstance(given, list) else ():
        name, is_pair, text = ("", "", word) if word.startswith("{") else word.partition("=")
        try:
            value = json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
        except (ValueError, RecursionError):
            value = text
        if not (is_pair or isinstance(value, dict)):
            raise ValueError(f'give NAME=VALUE, not "{word}"')
        found |= {name: value} if is_pair else value
    return found or given


def classes_source(source: str, info: ValidationInfo) -> str:
    return source if source == "imagenet" else _absolute(source, info)


Place = Annotated[
    str,
    BeforeValidator(lambda v: str(v) if hasattr(v, "__fspath__") else v),
    AfterValidator(_absolute),
]
JobName = Annotated[str, AfterValidator(_job_name)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]


def about(description: str, default: Any = None, **limits: Any) -> Any:
    return Field(default, description=description, **limits)
