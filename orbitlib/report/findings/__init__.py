"""The answers at the top of the page, in words."""

from orbitlib.report.findings.changes import change_finding
from orbitlib.report.findings.images import sensitivity_findings
from orbitlib.report.findings.manifolds import manifold_findings
from orbitlib.report.findings.phases import phase_findings
from orbitlib.report.findings.words import Finding

__all__ = [
    "Finding",
    "change_finding",
    "manifold_findings",
    "phase_findings",
    "sensitivity_findings",
]
