"""How a setting is declared. Flags, fingerprints and comparisons all read the declaration."""

from __future__ import annotations

import dataclasses
import hashlib
import json
from enum import StrEnum
from typing import Any


class Effect(StrEnum):
    NUMBERS = "numbers"
    """It changes the numbers, so that stored ones cannot be reused."""
    COLUMNS = "columns"
    """It adds columns, and leaves the others as they are."""
    OPERATIONAL = "operational"
    """It says where or how the job runs."""


def setting(
    effect: Effect,
    about: str,
    default: Any = None,
    *,
    adds: str | None = None,
    by_content: bool = False,
    positional: bool = False,
    **limits: Any,
) -> Any:
    """A field of a job's settings, or of a dataclass that they take in. `...` is no default.

    `adds` names a computed column that it turns on. A setting `by_content` enters fingerprints
    through what it leads to, such as a file's hash, and not as it is spelt.
    `limits` are pydantic's.
    """
    declared = {"effect": effect, "adds": adds, "by_content": by_content, "positional": positional}
    metadata = {"description": about, "json_schema_extra": declared, **limits}
    return dataclasses.field(default=default, metadata=metadata)


def fingerprint(*values: object) -> str:
    """A short name for settings and inputs, by which a run knows what was already done."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:24]
