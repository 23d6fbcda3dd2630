"""Lines of text, with a limit that ends the reading of a file that has no line breaks."""

from collections.abc import Iterator
from typing import IO

LONGEST_LINE = 8 * 2**20


class LongLine(ValueError):
    def __init__(self) -> None:
        super().__init__(
            f"has a line of more than {LONGEST_LINE // 2**20} MiB. Save it as text, with one row "
            "to a line."
        )


def lines_of(text: IO[str]) -> Iterator[str]:
    while line := text.readline(LONGEST_LINE + 1):
        if len(line) > LONGEST_LINE:
            raise LongLine
        yield line


def csv_fault(error: Exception, text: str) -> str:
    """The cause and remedy of a `csv.Error`. A field that is too long may come of a stray quote."""
    if "field limit" in str(error) and '"' not in text:
        return "a field of more than 131,072 characters. Shorten it"
    return f"an unbalanced quote ({error}). Correct its quoting, or copy the file again"
