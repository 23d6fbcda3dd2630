"""Checks of the numbers that the library's functions and estimators are given."""

import math
from numbers import Integral
from typing import Any, SupportsFloat

from orbitlib.errors import InputError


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
