"""A job over time: its runs, what changed last, each class's course, and what was left out."""

from orbitlib.report.history.runs import describe_history

__all__ = ["describe_history"]
