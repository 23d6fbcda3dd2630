"""Settings as typed values: how they are read from a flag or a jobs file, and checked."""

from __future__ import annotations

import dataclasses
import difflib
import posixpath
import re
from typing import Annotated, Any, TypeVar, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    create_model,
)

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.settings import Effect
from orbitlib.store.layout import JOB_NAME


class Settings(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=()
    )


class Declared(Settings):
    """Each field but `kind` is made by `orbitlib.settings.setting`, or the class does not load."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        for name in cls.model_fields.keys() - {"kind"}:
            if not isinstance(cls.declaration(name).get("effect"), Effect):
                raise TypeError(f"{cls.__name__}.{name} has no effect. Declare it by setting().")

    @classmethod
    def declaration(cls, name: str) -> dict[str, Any]:
        return cast(dict[str, Any], cls.model_fields[name].json_schema_extra or {})

    @classmethod
    def effects(cls) -> dict[str, Effect]:
        return {n: cls.declaration(n)["effect"] for n in cls.model_fields if n != "kind"}

    def with_effect(self, *effects: Effect) -> dict[str, Any]:
        names = {name for name, effect in self.effects().items() if effect in effects}
        return self.model_dump(mode="json", include=names)

    def fingerprinted(self) -> dict[str, Any]:
        """The settings that a fingerprint holds: those that change the numbers, unless they have
        their default. So a release that adds one recomputes nothing, and one that changes a
        default must raise its method's version."""
        return {
            name: value
            for name, value in self.with_effect(Effect.NUMBERS).items()
            if not self.declaration(name)["by_content"]
            and getattr(self, name) != type(self).model_fields[name].default
        }


def declared_in(options: type[Any]) -> type[Declared]:
    """The settings among a dataclass's fields."""
    own: dict[str, Any] = {f.name: (f.type, f) for f in dataclasses.fields(options) if f.metadata}
    return create_model(options.__name__, __base__=Declared, **own)


def absolute(path: str, info: ValidationInfo) -> str:
    """Relative paths start at the jobs file's folder, or else at the working directory."""
    if not path:
        raise ValueError("the path is empty")
    base: Location | None = (info.context or {}).get("base")
    if base is None or "://" in path or path.startswith(("/", "~")):
        return str(Location.of(path))
    return str(base.at(posixpath.normpath((base / path).path)))


def job_name(name: str) -> str:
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


Place = Annotated[
    str,
    BeforeValidator(lambda v: str(v) if hasattr(v, "__fspath__") else v),
    AfterValidator(absolute),
]
JobName = Annotated[str, AfterValidator(job_name)]
Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
_Model = TypeVar("_Model", bound=Settings)


def unknown_key(key: str, known: list[str], where: str) -> InputError:
    nearest = difflib.get_close_matches(key.lower(), known, 1, 0)[0]
    return InputError(f'{where}unknown key "{key}". Did you mean "{nearest}"?')


def parse(
    model: type[_Model], values: dict[str, Any], where: str = "", base: Location | None = None
) -> _Model:
    """Validate, with a one-line error. Without `where`, the values came from flags."""
    for key in values.keys() - model.model_fields.keys():
        raise unknown_key(key, list(model.model_fields), where)
    try:
        return model.model_validate(values, context={"base": base})
    except ValidationError as error:
        fault = error.errors()[0]
    message = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not fault["loc"]:
        spelling = (lambda m: m[1]) if where else (lambda m: f"--{m[1].replace('_', '-')}")
        message = re.sub(r"`(\w+)`", spelling, message)
        raise InputError(f"{where}{message.rstrip('.')}.")
    key = str(fault["loc"][0])
    name = key if where else f"--{key.replace('_', '-')}"
    if fault["type"] == "missing":
        raise InputError(f"{where}{name} is missing: {model.model_fields[key].description}.")
    raise InputError(f"{where}{name}: {message.rstrip('.')}.")
