"""`OrbitAtlas`, the scikit-learn estimator of many small orbits."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.manifold.archive import kind_of
from orbitlib.manifold.charts.cells import Tree
from orbitlib.manifold.charts.plan import AtlasOptions, Plan, fitted_splits, plan_atlas
from orbitlib.manifold.charts.saving import atlas_arrays, atlas_of
from orbitlib.manifold.charts.softplus.atlas import Atlas, mesh_pieces
from orbitlib.manifold.charts.softplus.stack import grid_times
from orbitlib.manifold.charts.spline.orientation import sides_of
from orbitlib.manifold.charts.spline.surface import Surface
from orbitlib.manifold.estimator import File, ManifoldEstimator
from orbitlib.manifold.fitted import Piece, Projection
from orbitlib.manifold.options import device_of, seed_of
from orbitlib.manifold.orbit.model.decoder import Decoder
from orbitlib.manifold.orbit_manifold import OrbitManifold
from orbitlib.manifold.sides import MOST_PLACES
from orbitlib.manifold.splits import status_of

JUDGED_POINTS = 16_384
"""The most held-out points by which a surface's expected errors are set."""


class ToleranceWarning(UserWarning):
    """The held-out points are farther from the atlas than its `tolerance` allows, or form no
    surface."""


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
    atlas_: Atlas | Surface
    vertical_rmse_: float | None = None
    covered_: float | None = None
    calibration_: float | None = None

    def __init__(
        self,
        dim: int = 2,
        *,
        charts: int | None = None,
        tolerance: float | None = None,
        standardize: bool = False,
        random_state: int | np.random.RandomState | None = 0,
        device: str | torch.device = "cpu",
    ) -> None:
        self.dim = dim
        self.charts = charts
        self.tolerance = tolerance
        self.standardize = standardize
        self.random_state = random_state
        self.device = device

    def fit(self, X: ArrayLike, y: object = None) -> OrbitAtlas:
        """Split the points (n, d) by `split_of`, fit, and measure the test split."""
        options = AtlasOptions.of(self.get_params())
        splits = self._split(X, options.dim, options.seed)
        points = np.concatenate([splits[n] for n in fitted_splits(options.dim, splits[0].shape[1])])
        generator, test = np.random.default_rng(options.seed), splits[2]
        sample = points[generator.permutation(len(points))[: options.sample_size(points.shape[1])]]
        plan, fitted = plan_atlas(sample, len(points), options), []
        with threadpool_limits(None if plan.kind == "softplus" else 1):  # for small matrices
            for group, cell in enumerate(plan.sort(points)):
                fitted += plan.fit(group, cell, options, {})
            self.assemble(plan, fitted, [generator.permutation(each) for each in splits[:2]], test)
        if advice := shortfall(
            self.status_, self.tolerance, self.charts, self.n_charts_, self.p95_error_
        ):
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

        `samples` are shuffled training and validation points.
        """
        tree = plan.tree.grafted([subtree for subtree, _ in fitted])
        leaves = [chart for _, charts in fitted for chart in charts]
        if not any(leaves):
            raise InputError("the points lie too far apart to form a surface. Check the columns.")
        if plan.kind == "softplus":
            self.atlas_ = Atlas(plan.frame, tree, leaves, device_of(self.device))
        else:
            sides = None if plan.kind == "terrain" else sides_of(list(filter(None, leaves)))
            self.atlas_ = Surface(plan.frame, tree, leaves, sides)
        self._pca, self._sides = plan.pca, None
        self.dim_, self.n_features_in_ = plan.pca.basis.shape
        self.radius_, self.flow_error_ = plan.radius, self.atlas_.flow_error()
        self.train_error_, self.validation_error_ = (
            float(self.reconstruction_error(rows[:4096]).mean()) if len(rows) else None
            for rows in samples
        )
        self._judge(test)
        return self

    def _judge(self, test: np.ndarray) -> None:
        """Set what the held-out points say of the atlas."""
        self.status_ = "fitted"
        self.test_error_ = self.pca_error_ = self.p95_error_ = self.p99_error_ = None
        self.vertical_rmse_ = self.covered_ = self.calibration_ = None
        if not len(test):
            return
        found = self._project(test)
        self.test_error_ = float(found.errors.mean())
        self.pca_error_ = float(self.pca_reconstruction_error(test).mean())
        self.p95_error_, self.p99_error_ = np.quantile(found.errors, [0.95, 0.99]).tolist()
        errors = (self.test_error_, self.pca_error_)
        self.status_ = status_of("fitted", *errors, self.radius_, len(test))
        if not isinstance(self.atlas_, Surface) or found.covered is None or found.dz is None:
            return
        self.covered_ = float(found.covered.mean())
        expected = self.atlas_.elevations(test[:JUDGED_POINTS, :2])[1]
        ratios = np.abs(found.dz[:JUDGED_POINTS] / expected)
        if len(ratios := ratios[np.isfinite(ratios)]) >= 50:
            self.calibration_ = float(np.quantile(ratios, 0.95) / 1.96)
        if self.atlas_.is_terrain and np.isfinite(found.dz).any():
            self.vertical_rmse_ = float(np.sqrt(np.nanmean(found.dz**2)))
        middle, high = np.quantile(found.errors, [0.5, 0.95])
        # Noise that is wider than the spacing is still thin beside the cloud, and has no long tail.
        if high > self.atlas_.spacing and (high > 8 * middle or high > 0.02 * self.radius_):
            self.status_ = "no_surface"

    @property
    def is_blended(self) -> bool:
        return isinstance(self.atlas_, Surface)

    @property
    def is_terrain(self) -> bool:
        return self.surface.is_terrain if self.is_blended else super().is_terrain

    @property
    def surface(self) -> Surface:
        """The blended surface, for what only that has: heights, and how sure they are."""
        check_is_fitted(self, "dim_")
        if not isinstance(self.atlas_, Surface):
            raise InputError(
                "heights need an atlas of dim=2 that this release fitted to x, y and z. "
                "Fit the scan again."
            )
        return self.atlas_

    def height(self, xy: ArrayLike) -> np.ndarray:
        """The surface's z over places (n, 2), or NaN outside the scan. Of several layers, the
        highest."""
        return self.surface.elevations(self._checked_times(xy, "places"))[0]

    @property
    def n_charts_(self) -> int:
        return len(self.atlas_.charts)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The chart (n,) of each point (n, d)."""
        return self._encode(self._points(X))[1]

    def inverse_transform(self, X: ArrayLike, charts: ArrayLike) -> np.ndarray:
        """The points (n, d) at times (n, m) of those charts, moved first into their domains."""
        times, numbers = self._checked_times(X), np.asarray(charts)
        is_known = (
            numbers.dtype.kind in "iu" and ((numbers >= 0) & (numbers < self.n_charts_)).all()
        )
        if numbers.shape not in ((), (len(times),)) or (numbers.size and not is_known):
            raise InputError(
                f"give one chart from 0 to {self.n_charts_ - 1} for each row, as predict does."
            )
        return self.atlas_.decode(times, np.broadcast_to(numbers, len(times)).astype(np.int64))

    def decoder(self, chart: int) -> tuple[Decoder, np.ndarray]:
        """A chart as an origin and fields, and the centre that they are measured from.

        Both are in working coordinates, in which the cloud is centred and has radius one.
        """
        check_is_fitted(self, "dim_")
        return self.atlas_.decoder(chart), self.atlas_.charts[chart].centre

    def sample(self, n_samples: int = 1, random_state: int | None = None) -> np.ndarray:
        """New points (n_samples, d) on the domains, each chart with its share of the data."""
        check_is_fitted(self, "dim_")
        generator, charts = np.random.default_rng(seed_of(random_state)), self.atlas_.charts
        counts = np.array([chart.count for chart in charts])
        owners = generator.choice(len(charts), n_samples, p=counts / counts.sum())
        if self.dim_ > 3:  # the domain is a box, whose corners are far from the data
            return self.atlas_.decode(generator.normal(0, 0.25, (n_samples, self.dim_)), owners)
        times = np.empty((n_samples, self.dim_))
        for number in np.unique(owners):
            rows, chart = owners == number, charts[number]
            cells = generator.choice(np.argwhere(chart.domain), rows.sum())
            times[rows] = grid_times(chart, cells + generator.uniform(-0.5, 0.5, cells.shape))
        return self.atlas_.decode(times, owners)

    def pieces(self, most: float = np.inf) -> Iterator[Piece]:
        return self.surface.mesh_pieces(most) if self.is_blended else super().pieces()

    def _mesh_pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        assert isinstance(self.atlas_, Atlas)
        return mesh_pieces(self.atlas_)

    def save(self, path: File) -> None:
        """Write one safetensors file, to a local path or a URI."""
        check_is_fitted(self, "dim_")
        self._write(path, {}, atlas_arrays(self.atlas_), 2 if self.is_blended else 1)

    @classmethod
    def load(cls, path: File, device: str | torch.device = "cpu") -> OrbitAtlas:
        """Read what `save` wrote."""
        atlas = cls(device=device)
        atlas.atlas_ = atlas_of(atlas._read(path)[1], device_of(device))
        return atlas

    def _project(self, points: np.ndarray) -> Projection:
        return self.surface.project(points) if self.is_blended else super()._project(points)

    def _nearest(self, points: np.ndarray) -> np.ndarray:
        return self.surface.project(points).nearest if self.is_blended else super()._nearest(points)

    def _encode(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.atlas_.encode(points)

    def _decode(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        return self.atlas_.decode(times, charts)

    def _linearise(self, times: np.ndarray, charts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        assert isinstance(self.atlas_, Atlas)
        return self.atlas_.linearise(times, charts)

    def _spread(self) -> tuple[np.ndarray, np.ndarray]:
        assert isinstance(self.atlas_, Atlas)
        times, charts = self.atlas_.stack.anchors
        every = 1 + len(times) // MOST_PLACES
        return times[::every], charts[::every]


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
