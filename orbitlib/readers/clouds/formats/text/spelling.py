"""How numbers and missing values are spelt in a text file."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orbitlib.readers.clouds.table import FormatError

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "?", "-", ".", "\\N")

_MISSING = {word.casefold() for word in MISSING} | {"--", "–", "—", "<na>", "nan(ind)", "-nan(ind)"}
# As spreadsheets and Microsoft's C library print them: #DIV/0!, #NAME?, -1.#IND00.
_ERROR = re.compile(r"#N/A|#[A-Z/0]+[!?]|[-+]?1\.#[A-Z]+\d*")
_PLAIN = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
_NUMBER = re.compile(
    r"[-+−(]?(?:(?:\d++[.,]?\d*+|[.,]\d++)(?:[ed][-+]?\d+)?"
    r"|\d{1,3}(?:[.,'’\s]\d{3})+(?:[.,]\d+)?|nan|inf|infinity)[-)]?",
    re.IGNORECASE,
)
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING or _ERROR.fullmatch(cell) is not None


def is_number(cell: str) -> bool:
    """Whether a person would call it a number, even in a spelling that `to_floats` refuses."""
    return _NUMBER.fullmatch(cell) is not None


def is_whole(cell: str) -> bool:
    return cell.lstrip("-").isdecimal()


def value_of(cell: str) -> float:
    """A cell's number with either decimal mark, or NaN, for judging a file's layout."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return np.nan


def is_word(cell: str) -> bool:
    return not is_number(cell) and not is_missing(cell)


def decimal_mark(numbers: Sequence[str], delimiter: str) -> str:
    """The decimal mark of a file that holds these numbers."""
    commas = [cell for cell in numbers if cell.rfind(",") > cell.rfind(".")]
    points = [cell for cell in numbers if cell.rfind(".") > cell.rfind(",")]
    if len(commas) <= len(points):
        return "."
    # Semicolons separate fields precisely where the comma is the decimal mark.
    if delimiter != ";" and all(_THOUSANDS.fullmatch(cell) for cell in commas):
        raise FormatError(
            f'the comma in "{commas[0]}" may mark decimals or thousands. '
            "Save it with decimal points and no thousands separators."
        )
    return ","


def to_floats(
    cells: Sequence[str] | pa.Array,
    decimal: str,
    name: str,
    first_row: int | None,
    faults: dict[int, str],
) -> NDArray[np.float64]:
    """One column's numbers, with NaN for a missing value or a word.

    A cell that has digits and is no plain number stops the reading: rejecting every "1,234.5" or
    "(3.1)" would cut the large or the negative part off the cloud.
    """
    given = pa.array(cells, pa.string())
    text = pc.replace_substring(given, "−", "-")
    if decimal == ",":
        text = pc.replace_substring(pc.replace_substring(text, ".", "_"), ",", ".")
    plain = pc.match_substring_regex(text, _PLAIN)
    for row in pc.indices_nonzero(pc.invert(plain)).to_pylist():
        cell = given[row].as_py()
        if is_missing(cell):
            continue
        if any(map(str.isdigit, cell)):
            place = "a row" if first_row is None else f"data row {first_row + row + 1}"
            raise FormatError(
                f'{place} has {cell[:40]!r} in column "{name}", which is '
                f"not a plain number. Write numbers like -1234{decimal}5, without thousands "
                "separators or units."
            )
        faults.setdefault(row, f'{cell[:40]!r} in column "{name}" is not a number')
    return pc.if_else(plain, text, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
