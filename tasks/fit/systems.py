"""The reference system that a fit works in."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import numpy as np

from orbitlib.elevation import crs
from orbitlib.errors import InputError
from orbitlib.readers.clouds import CloudPlan, read_piece
from orbitlib.store.fits import SavedManifold

if TYPE_CHECKING:
    from tasks.fit.settings import FitJob

_log = logging.getLogger("orbitlib")


def in_working_system(plan: CloudPlan, job: FitJob, saved: list[SavedManifold]) -> CloudPlan:
    """The cloud in one linear unit, and in the system of any `saved` fits."""
    working = plan.linear()
    for manifold in saved:
        working = _as_fitted(plan, working, manifold, is_asked=bool(job.crs))
    if working.crs != plan.input_crs:
        names = map(crs.name_of, (plan.input_crs, working.crs))
        _log.info("Converting from %s to %s.", *names)
    if not (working.crs or saved or job.standardize):
        _refuse_degrees(plan)
    return working


def unit_of(plan: CloudPlan) -> str | None:
    """That of every length in the fit. Other columns beside x, y and z have units of their own."""
    return crs.unit_of(plan.crs) if len(plan.pieces[0].choice.axes) == plan.dimension else None


def _as_fitted(
    plan: CloudPlan, working: CloudPlan, saved: SavedManifold, is_asked: bool
) -> CloudPlan:
    system, source = saved.orbit.crs_, saved.orbit.input_crs_
    fitted = f"{saved.file} was fitted to {crs.name_of(source or system)}"
    if plan.crs is None and source and source != system:
        raise InputError(f"{fitted}, and the cloud states no system. State it with --crs.")
    if plan.crs is None or not crs.parsed(system):
        return working
    if source is None and working.crs != plan.crs and plan.dimension > 2:
        raise InputError(f"{fitted} without converting it to one linear unit. Fit it anew.")
    is_other = crs.differ(plan.crs, system) and crs.differ(plan.crs, source or system)
    if is_other and not is_asked:
        raise InputError(
            f"{fitted}, but the cloud is in {crs.name_of(plan.crs)}. Convert it by giving the "
            "fit's system to --crs, or fit it anew."
        )
    return plan.converted(system)


def _refuse_degrees(plan: CloudPlan) -> None:
    """No scan of a surface is a hundred times as high as it is wide, within one unit of plan."""
    if plan.dimension != 3 or (chunk := next(read_piece(plan.pieces[0]), None)) is None:
        return
    if len(chunk.points) < 20:
        return
    low, high = np.quantile(chunk.points, [0.05, 0.95], axis=0)
    width, height = (high - low)[:2].max(), (high - low)[2]
    if 0 < 100 * width < min(height, 100) and 10 * width < np.abs(low[:2]).max() <= 180:
        raise InputError(
            f"{plan.files[0].location}: it is {width:.2g} wide and {height:.2g} high, so it seems "
            "to be in degrees. State its system, as in --crs EPSG:4326, with the longitude first. "
            "For columns of other kinds, pass --standardize."
        )
