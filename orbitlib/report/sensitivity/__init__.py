"""A Lyapunov job in the report."""

from orbitlib.report.findings import sensitivity_findings
from orbitlib.report.history.files import changed_images
from orbitlib.report.sensitivity.exponents import describe_sensitivity
from orbitlib.report.sensitivity.models import against_rival, class_means
from orbitlib.report.shifts import image_shifts
from orbitlib.report.tables import Section, Tracking
from orbitlib.store.comparison import MEASURE

__all__ = ["SECTION", "describe_sensitivity"]

SECTION = Section(
    "Lyapunov exponents",
    describe_sensitivity,
    sensitivity_findings,
    Tracking(MEASURE, "image", class_means, image_shifts, changed_images),
    against_rival,
)
