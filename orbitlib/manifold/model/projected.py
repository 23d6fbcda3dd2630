"""What a fit finds out about each point, and about each place on a map."""

from typing import NamedTuple

import numpy as np


class Projection(NamedTuple):
    """`charts` is None for one orbit, and the last three are None unless it is a surface in 3-D.

    A point is `covered` if its nearest point lies within the scanned area, and not on its edge.
    The others have NaN for `signed_errors`, and for `dz`, the height above the surface.
    """

    times: np.ndarray
    charts: np.ndarray | None
    nearest: np.ndarray
    errors: np.ndarray
    signed_errors: np.ndarray | None = None
    covered: np.ndarray | None = None
    dz: np.ndarray | None = None


class Elevations(NamedTuple):
    """Over each place: the height, the standard error of a new point there and that of the surface
    itself, and the area that a point has to itself. All are NaN outside the scan."""

    z: np.ndarray
    errors: np.ndarray
    doubts: np.ndarray
    areas: np.ndarray
