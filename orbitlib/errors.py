"""Errors that are shown to users as one line: the file or setting, the cause and the remedy."""

import contextlib
import math
import sysconfig
import traceback
from collections.abc import Iterator
from numbers import Integral
from pathlib import Path
from typing import Any, SupportsFloat


class OrbitError(Exception):
    """A run failed for a known reason. The command exits with status 1."""


class InputError(OrbitError, ValueError):
    """A setting or an input cannot be used. The command exits with status 2."""


class CheckFailed(OrbitError):
    """The work was done, and its results did not pass. The command exits with status 3."""


class UnusableImage(InputError):
    """The message is the reason, as `rejects` records it."""


class DamagedFile(OrbitError):
    """A file of a store is missing, or is not as it was written."""

    def __init__(self, message: str, file: object = None) -> None:
        super().__init__(message)
        self.file = file


def first_line(error: BaseException) -> str:
    """Of another library's error, to name the cause in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def cause_of(error: BaseException) -> str:
    """Of a run's failure, as it is recorded. An interruption has none."""
    return (str(error).strip() or type(error).__name__) if isinstance(error, Exception) else ""


def is_own(file: str) -> bool:
    """Whether a source file is the user's, and no part of Python, a library or this program."""
    installed = [sysconfig.get_path("stdlib"), str(Path(__file__).parents[1])]
    is_installed = file.startswith(("<", *installed)) or "-packages/" in file
    return Path(file).is_absolute() and not is_installed


def own_place(error: BaseException) -> str:
    """Words for the last of the user's own lines that the error passed, if it passed any."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if is_own(frame.filename)][-1:]
    return "".join(f" at {frame.filename}, line {frame.lineno}" for frame in own)


def described(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")


@contextlib.contextmanager
def naming_own_code() -> Iterator[None]:
    """An exception from the user's code, such as a model's `forward`, becomes one line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OrbitError) or not own_place(error):
            raise
        raise OrbitError(f"Your code failed{own_place(error)}: {described(error)}") from None


def check_integer(name: str, value: Any, least: int, otherwise: str = "") -> int:
    """`otherwise` ends the remedy, as in ", or None"."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(
            f"{name}: {value!r} cannot be used. Give an integer, {least} or more{otherwise}."
        )
    return int(value)


def check_positive(name: str, value: Any) -> float:
    is_scalar = isinstance(value, SupportsFloat) and getattr(value, "ndim", 0) == 0
    if not is_scalar or not 0 < float(value) < math.inf:
        raise InputError(f"{name}: {value!r} cannot be used. Give a finite number above 0.")
    return float(value)
