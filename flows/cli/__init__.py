"""The `orbit` command."""

from flows.cli.entry import main, run

__all__ = ["main", "run"]
