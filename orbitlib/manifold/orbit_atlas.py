"""`OrbitAtlas`, the scikit-learn estimator of many small orbits."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.manifold.atlas.cells import Tree
from orbitlib.manifold.atlas.chart import Chart
from orbitlib.manifold.atlas.meshes import mesh_pieces
from orbitlib.manifold.atlas.model import Atlas
from orbitlib.manifold.atlas.plan import AtlasOptions, Plan, plan_atlas
from orbitlib.manifold.atlas.solver import Solver
from orbitlib.manifold.atlas.surface import grid_times
from orbitlib.manifold.base import File, ManifoldEstimator
from orbitlib.manifold.estimator import OrbitManifold
from orbitlib.manifold.model.archive import kind_of
from orbitlib.manifold.model.decoder import Decoder
from orbitlib.manifold.moments import Moments
from orbitlib.manifold.options import device_of, seed_of
from orbitlib.manifold.sides import MOST_PLACES


class ToleranceWarning(UserWarning):
    """The held-out points are farther from the atlas than its `tolerance` allows."""


class OrbitAtlas(ManifoldEstimator):
    """Fits a small orbit, a chart, to each piece of a cloud. docs/atlas.md lists the attributes.

    Args:
        dim: The number m of flows in each chart, below the number of columns.
        charts: How many charts; with a `tolerance`, the most. Without either it is 128.
        tolerance: Cut until 95% of held-out points lie within this distance, in the input's units.
        standardize: Scale each column by its own deviation, not all by one number.
        random_state: Seeds the splits and the fit.
        device: "cpu", "cuda" or "auto".
    """

    _KIND = "orbit atlas"
    _RESULTS = (*ManifoldEstimator._RESULTS, "p95_error", "p99_error")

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
        train, validation, test = self._split(X, options.dim, options.seed)
        size = options.sample_size(train.shape[1])
        sample = np.random.default_rng(options.seed).permutation(train)[:size]
        moments = Moments.of(train)
        plan = plan_atlas(sample, moments, options)
        cells, solver, fitted = plan.cells(train), Solver(options.dim, options.device), []
        for leaves in plan.groups():
            fitted += plan.fit(leaves, [next(cells) for _ in leaves], options, solver, {})
        self.assemble(plan, fitted, moments.radius, sample, validation)
        if len(test):
            errors = self.reconstruction_error(test)
            self.test_error_ = float(errors.mean())
            self.pca_error_ = float(self.pca_reconstruction_error(test).mean())
            self.p95_error_, self.p99_error_ = np.quantile(errors, [0.95, 0.99]).tolist()
        if advice := shortfall(options.tolerance, options.charts, self.n_charts_, self.p95_error_):
            warnings.warn(advice, ToleranceWarning, stacklevel=2)
        return self

    def assemble(
        self,
        plan: Plan,
        fitted: Sequence[tuple[Tree, Sequence[Chart | None]]],
        radius: float,
        train: np.ndarray,
        validation: np.ndarray,
    ) -> OrbitAtlas:
        """Set the fitted attributes from a plan's charts, wherever they were fitted."""
        tree = plan.tree.grafted([subtree for subtree, _ in fitted])
        leaves = [chart for _, charts in fitted for chart in charts]
        self.atlas_ = Atlas(plan.frame, tree, leaves, device_of(self.device))
        self._pca, self._sides = plan.pca, None
        self.dim_, self.n_features_in_ = plan.pca.basis.shape
        self.status_, self.radius_, self.flow_error_ = "fitted", radius, self.atlas_.flow_error()
        self.train_error_, self.validation_error_ = (
            float(self.reconstruction_error(rows[:4096]).mean()) if len(rows) else None
            for rows in (train, validation)
        )
        self.test_error_ = self.pca_error_ = self.p95_error_ = self.p99_error_ = None
        return self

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
        return self.atlas_.charts[chart].decoder(), self.atlas_.charts[chart].centre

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

    def _mesh_pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        return mesh_pieces(self.atlas_)

    def save(self, path: File) -> None:
        """Write one safetensors file, to a local path or a URI."""
        check_is_fitted(self, "dim_")
        self._write(path, {}, self.atlas_.arrays())

    @classmethod
    def load(cls, path: File, device: str | torch.device = "cpu") -> OrbitAtlas:
        """Read what `save` wrote."""
        atlas = cls(device=device)
        atlas.atlas_ = Atlas.from_arrays(atlas._read(path)[1], device_of(device))
        return atlas

    def _encode(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.atlas_.encode(points)

    def _decode(self, times: np.ndarray, charts: np.ndarray) -> np.ndarray:
        return self.atlas_.decode(times, charts)

    def _linearise(self, times: np.ndarray, charts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.atlas_.linearise(times, charts)

    def _spread(self) -> tuple[np.ndarray, np.ndarray]:
        times, charts = self.atlas_.surface.anchors
        every = 1 + len(times) // MOST_PLACES
        return times[::every], charts[::every]


def shortfall(
    tolerance: float | None, most: int | None, charts: int, p95: float | None
) -> str | None:
    """What to tell the user, if the held-out points miss the tolerance."""
    if tolerance is None or p95 is None or p95 <= tolerance:
        return None
    is_capped = most is not None and charts >= 0.9 * most
    cause = "Allow more charts." if is_capped else "The rest is probably noise."
    return (
        f"The tolerance of {tolerance:g} is out of reach: with {charts:,} charts, 95% of held-out "
        f"points lie within {p95:.3g}. {cause}"
    )


def load_manifold(path: File, device: str = "cpu") -> OrbitManifold | OrbitAtlas:
    """Read a saved orbit or atlas, whichever the file holds."""
    file = Location.of(path)
    is_atlas = file.info().is_file and kind_of(file.read()) == OrbitAtlas._KIND
    return (OrbitAtlas if is_atlas else OrbitManifold).load(file, device)
