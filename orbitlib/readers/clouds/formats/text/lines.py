"""Cutting and checking runs of lines as bytes, without looking at them one by one."""

import re

import numpy as np

_SMALL_BYTES = 2**15
_QUOTE_REACH = 2**16


def row_end(content: bytes, limit: int) -> int:
    """The end of the last row before `limit`, which a line break within quotes is not."""

    def line_end(before: int) -> int:
        before = max(0, before)
        newline = content.rfind(b"\n", 0, before)
        return (newline if newline >= 0 else content.rfind(b"\r", 0, before)) + 1

    end = last = line_end(limit)
    quotes = content.count(b'"', 0, end)
    while quotes % 2 and end > last - _QUOTE_REACH:
        earlier = line_end(end - 1)
        quotes -= content.count(b'"', earlier, end)
        end = earlier
    # A quote that is open for so long is an inch mark.
    return last if quotes % 2 else end


def divided(content: bytes) -> list[bytes]:
    """Smaller blocks, so that one stray line does not slow down a hundred thousand tidy ones."""
    size = max(_SMALL_BYTES, len(content) // 16)
    parts = []
    while len(content) > 2 * size and (end := row_end(content, size)):
        parts.append(content[:end])
        content = content[end:]
    return [*parts, content]


def single_spaced(content: bytes) -> bytes:
    """The same lines with one space between fields and none around them."""
    codes = np.frombuffer(content.translate(bytes.maketrans(b"\t\r", b" \n")), np.uint8)
    space, newline = ord(" "), ord("\n")
    after_gap = np.concatenate([[True], (codes[:-1] == space) | (codes[:-1] == newline)])
    return codes[~(after_gap & (codes == space))].tobytes().replace(b" \n", b"\n")


def has_comment(content: bytes) -> bool:
    if not any(mark in content for mark in (b"#", b"//", b"%")):
        return False
    return re.search(rb"[\r\n][ \t]*(#|//|%\s)", b"\n" + content) is not None


def has_bare_separators(content: bytes, delimiter: str) -> bool:
    gaps = b' \t"' + re.escape(delimiter).encode()
    return re.search(rb"[\r\n][" + gaps + rb"]+[\r\n]", b"\n" + content) is not None
