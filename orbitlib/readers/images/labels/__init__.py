"""Labels of images, as folders, sidecars and tables declare them."""

from __future__ import annotations

from typing import NamedTuple

FOLDERS, SIDECARS, TABLES = "folders", "sidecars", "tables"


class LabelChoice(NamedTuple):
    """What `--label-column` asks for: a source, a column or JSON key, or both as `tables:NAME`."""

    source: str | None
    column: str | None

    @classmethod
    def of(cls, label_column: str | None) -> LabelChoice:
        source, _, column = (label_column or "").partition(":")
        if label_column == FOLDERS or source in (SIDECARS, TABLES):
            return cls(source, column or None)
        return cls(None, label_column)

    def of_source(self, source: str) -> str:
        """How to ask for the same column from that source alone."""
        return f"{source}:{self.column}" if self.column and source != FOLDERS else source
