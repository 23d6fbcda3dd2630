"""`OrbitAtlas`, the scikit-learn estimator of many small orbits."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.manifold.archive import kind_of
from orbitlib.manifold.charts.atlas import Atlas
from orbitlib.manifold.charts.cells import Tree
from orbitlib.manifold.charts.plan import AtlasOptions, Plan, fitted_splits, plan_atlas
from orbitlib.manifold.charts.saving import atlas_arrays, atlas_of
from orbitlib.manifold.charts.softplus.atlas import SoftplusAtlas
from orbitlib.manifold.charts.spline.surface import Surface
from orbitlib.manifold.estimator import File, ManifoldEstimator
from orbitlib.manifold.fitted import Projection
from orbitlib.manifold.options import device_of
from orbitlib.manifold.orbit.model.decoder import Decoder
from orbitlib.manifold.orbit_manifold import OrbitManifold
from orbitlib.manifold.stream import Rows, drawn

SCORED_POINTS = 4096
"""The most training and validation points whose errors are averaged."""
CALIBRATION_POINTS = 16_384
"""The most held-out points by which a surface's expected errors are set."""


class ToleranceWarning(UserWarning):
    """The held-out points are farther from the atlas than its `tolerance` allows, or form no
    surface."""


@dataclass(eq=False, repr=False)
class OrbitAtlas(ManifoldEstimator):
    """Fits a small orbit, a chart, to each piece of a cloud. docs/atlas.md lists the attributes.

    Args:
        dim: The number m of flows in each chart, below the number of columns.
        charts: How many charts; with a `tolerance`, the most. Without either, a surface in three
            dimensions is cut down to its noise, and anything else gets 128.
        tolerance: Cut until 95% of held-out points lie within this distance, in the input's units.
        standardize: Scale each column by its own deviation, not all by one number.
        random_state: Seeds the splits and the fit.
        device: "cpu", "cuda" or "auto".
    """

    _KIND = "orbit atlas"
    _RESULTS = (
        *ManifoldEstimator._RESULTS,
        *("p95_error", "p99_error", "vertical_rmse", "covered", "calibration"),
    )

    dim: int = 2
    _: KW_ONLY
    charts: int | None = None
    tolerance: float | None = None
    standardize: bool = False
    random_state: int | np.random.RandomState | None = 0
    device: str | torch.device = "cpu"

    def fit(self, X: ArrayLike, y: object = None) -> OrbitAtlas:
        """Split the points (n, d) by `split_of`, fit, and measure the test split."""
        options = AtlasOptions.of(self.get_params())
        train, validation, test = self._split(X, options.dim, options.seed)
        generator, columns = np.random.default_rng(options.seed), train.shape[1]
        numbers = [(train, validation)[n].numbers for n in fitted_splits(options.dim, columns)]
        points = Rows(train.points, np.concatenate(numbers))
        plan = plan_atlas(
            drawn(points, options.sample_size(columns), generator), len(points), options
        )
        fitted = []
        with threadpool_limits(None if plan.kind == "softplus" else 1):  # for small matrices
            for group, cell in enumerate(plan.sort(points)):
                fitted += plan.fit(group, cell, options, {})
            samples = [drawn(each, SCORED_POINTS, generator) for each in (train, validation)]
            self.assemble(plan, fitted, samples, test)
        reached = (len(self._atlas.charts), self.p95_error_)
        if advice := shortfall(self.status_, self.tolerance, self.charts, *reached):
            warnings.warn(advice, ToleranceWarning, stacklevel=2)
        return self

    def assemble(
        self,
        plan: Plan,
        fitted: Sequence[tuple[Tree, Sequence[Any]]],
        samples: Sequence[np.ndarray],
        test: np.ndarray,
    ) -> OrbitAtlas:
        """Set the fitted attributes from a plan's charts, wherever they were fitted.

        `samples` are shuffled samples of the training and validation points.
        """
        self._adopt(plan.assemble(fitted, device_of(self.device)))
        if isinstance(self._atlas, SoftplusAtlas):
            self._atlas.remember(samples[0])
        self._pca = plan.pca
        self.dim_, self.n_features_in_ = plan.pca.basis.shape
        self.radius_, self.flow_error_ = plan.radius, self._atlas.flow_error()
        self.train_error_, self.validation_error_ = (
            float(self.reconstruction_error(rows).mean()) if len(rows) else None for rows in samples
        )
        self.status_ = "fitted"
        self.test_error_ = self.pca_error_ = self.p95_error_ = self.p99_error_ = None
        self.vertical_rmse_ = self.covered_ = self.calibration_ = None
        if len(test):
            found = self._atlas.project(test)
            self._measure(test, found.errors)
            self.p95_error_, self.p99_error_ = np.quantile(found.errors, [0.95, 0.99]).tolist()
            if self.has_heights:
                self._measure_heights(test, found)
        return self

    def _adopt(self, atlas: Atlas) -> None:
        self._atlas, self.n_charts_ = atlas, len(atlas.charts)
        self.fields_ = "mlp" if atlas.kind == "softplus" else "spline"

    def _measure_heights(self, test: np.ndarray, found: Projection) -> None:
        """Set what the test split says of a blended surface."""
        assert found.covered is not None
        assert found.dz is not None
        self.covered_ = float(found.covered.mean())
        expected = self.surface.elevations(test[:CALIBRATION_POINTS, :2]).errors
        ratios = np.abs(found.dz[:CALIBRATION_POINTS] / expected)
        if len(ratios := ratios[np.isfinite(ratios)]) >= 50:
            self.calibration_ = float(np.quantile(ratios, 0.95) / 1.96)
        if self.is_terrain and np.isfinite(found.dz).any():
            self.vertical_rmse_ = float(np.sqrt(np.nanmean(found.dz**2)))
        middle, high = np.quantile(found.errors, [0.5, 0.95])
        # Noise that is wider than the spacing is still thin beside the cloud, and has no long tail.
        if high > self.surface.spacing and (high > 8 * middle or high > 0.02 * self.radius_):
            self.status_ = "no_surface"

    @property
    def manifold_(self) -> Atlas:
        check_is_fitted(self, "dim_")
        return self._atlas

    @property
    def surface(self) -> Surface:
        """The blended surface, for what only that has: heights, and how sure they are."""
        if not isinstance(self.manifold_, Surface):
            raise InputError(
                "heights need an atlas of dim=2 that this release fitted to x, y and z. "
                "Fit the scan again."
            )
        return self.manifold_

    def height(self, xy: ArrayLike) -> np.ndarray:
        """The surface's z over places (n, 2), or NaN outside the scan. Of several layers, the
        highest."""
        return self.surface.elevations(self._checked_times(xy, "places")).z

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The chart (n,) of each point (n, d)."""
        return self._in_batches(lambda x: self.manifold_.encode(x)[1], X)

    def inverse_transform(self, X: ArrayLike, charts: ArrayLike) -> np.ndarray:
        """The points (n, d) at times (n, m) of those charts, moved first into their domains."""
        times, numbers = self._checked_times(X), np.asarray(charts)
        count = len(self._atlas.charts)
        is_known = numbers.dtype.kind in "iu" and ((numbers >= 0) & (numbers < count)).all()
        if numbers.shape not in ((), (len(times),)) or (numbers.size and not is_known):
            raise InputError(f"give one chart from 0 to {count - 1} for each row, as predict does.")
        return self._atlas.decode(times, np.broadcast_to(numbers, len(times)).astype(np.int64))

    def decoder(self, chart: int) -> tuple[Decoder, np.ndarray]:
        """A chart as an origin and fields, and the centre that they are measured from.

        Both are in working coordinates, in which the cloud is centred and has radius one.
        """
        return self.manifold_.decoder(chart), self._atlas.charts[chart].centre

    def _content(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        return {}, atlas_arrays(self._atlas)

    @classmethod
    def load(cls, path: File, device: str | torch.device = "cpu") -> OrbitAtlas:
        """Read what `save` wrote."""
        atlas = cls(device=device)
        atlas._adopt(atlas_of(atlas._read(path)[1], device_of(device)))
        return atlas


def shortfall(
    status: str,
    tolerance: float | None,
    most: int | None,
    charts: int,
    p95: float | None,
    unit: str = "",
) -> str | None:
    """What to tell the user, if the cloud is no surface or misses the tolerance."""
    if status == "no_surface":
        return (
            f"The cloud is no surface: 5% of held-out points lie over {p95:.3g}{unit} from the "
            "best one, as trees or a second layer would. Fit only the points of one surface."
        )
    if status == "worse_than_pca":
        return "The atlas is farther from held-out points than PCA's subspace. Check the columns."
    if tolerance is None or p95 is None or p95 <= tolerance:
        return None
    is_capped = most is not None and charts >= 0.7 * most
    cause = "Allow more charts." if is_capped else "The rest is probably noise."
    return (
        f"The tolerance of {tolerance:g}{unit} is out of reach: with {charts:,} charts, 95% of "
        f"held-out points lie within {p95:.3g}{unit}. {cause}"
    )


def load_manifold(path: File, device: str = "cpu") -> OrbitManifold | OrbitAtlas:
    """Read a saved orbit or atlas, whichever the file holds."""
    file = Location.of(path)
    is_atlas = file.info().is_file and kind_of(file.read()) == OrbitAtlas._KIND
    return (OrbitAtlas if is_atlas else OrbitManifold).load(file, device)
