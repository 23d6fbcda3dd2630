"""What the page shows of an ensemble run: a phase diagram for each activation."""

from __future__ import annotations

from orbitlib.lyapunov.mean_field import ACTIVATIONS, critical_variance
from orbitlib.report.allowance import Allowance
from orbitlib.report.findings import phase_findings
from orbitlib.report.tables import Row, RunTables, Section


def describe_phases(tables: RunTables, allowance: Allowance) -> Row:
    """`dead` marks an exponent of −inf, which the page could not tell from a missing one."""
    cells = tables.use("ensemble").rows(
        """
        SELECT activation, width, variance, exponent, standard_error, mean_field,
               exponent = '-inf'::DOUBLE AS dead, isfinite(exponent) AND exponent > 0 AS chaotic
        FROM ensemble ORDER BY activation, width, variance
        """
    )
    return {
        "diagrams": [
            {
                "activation": activation,
                "critical": critical_variance(activation) if activation in ACTIVATIONS else None,
                "cells": [cell for cell in cells if cell["activation"] == activation],
            }
            for activation in dict.fromkeys(cell["activation"] for cell in cells)
        ]
    }


SECTION = Section("Random networks", describe_phases, phase_findings)
