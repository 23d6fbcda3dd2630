"""Answers from a store: the HTML report, and in `explain` the figure for one image."""

from orbitlib.report.page import write_report

__all__ = ["write_report"]
