"""`OrbitManifold`, the scikit-learn transformer."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial import KDTree
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data
from torch import nn

from orbitlib.errors import InputError
from orbitlib.locations import Location
from orbitlib.manifold import brackets, geometry, saving
from orbitlib.manifold.confidence import RiskBound, held_out_bound
from orbitlib.manifold.outcome import check_size, fit_stream
from orbitlib.manifold.settings import Settings, device_of, seed_of
from orbitlib.manifold.splits import split_of
from orbitlib.manifold.stream import ArrayStream, Checkpoint, PointStream


class PcaFallbackWarning(UserWarning):
    """No curved manifold beat PCA on the validation points, so the fit is PCA's subspace."""


class OrbitManifold(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Fits G(x) = e^{a_m(x) f_m} ∘ … ∘ e^{a_1(x) f_1} ξ to points, minimising mean |x − G(x)|.

    `transform` is the encoder a, and `inverse_transform` the flows. Every coordinate and error is
    in the input's units. docs/manifolds.md lists the attributes.

    Args:
        dim: The number m of flows, below the number of columns; or "auto".
        fields: "mlp", "affine", "recurrent", "constant", or m torch modules, each from (n, d) to
            (n, d) in centred and scaled coordinates. Modules are copied, not trained in place.
        encoder: "mlp", which may tear between its cells; "smooth", which cannot; or "linear".
        standardize: Scale each column by its own deviation, not all by one number.
        stable: Fields contract, and times are not negative.
        bounded: Fields keep to the paper's norm bounds.
        max_time: A limit on the size of every time; by default the data sets it.
        refine: Improve each point's times by Gauss–Newton after encoding.
        integrator: "rk4", with steps checked against torchdiffeq, or torchdiffeq's "dopri5".
        max_steps: A limit on optimiser steps; by default the validation error ends the fit.
        threshold: The relative validation error that satisfies `dim="auto"`.
        random_state: Seeds the splits and the fit.
        device: "cpu", "cuda" or "auto".
    """

    test_error_: float | None
    pca_error_: float | None

    def __init__(
        self,
        dim: int | str = 2,
        *,
        fields: str | Sequence[nn.Module] = "mlp",
        encoder: str = "mlp",
        standardize: bool = False,
        stable: bool = False,
        bounded: bool = False,
        max_time: float | None = None,
        refine: bool = False,
        integrator: str = "rk4",
        max_steps: int | None = None,
        threshold: float = 0.02,
        random_state: int | np.random.RandomState | None = 0,
        device: str | torch.device = "cpu",
    ) -> None:
        self.dim = dim
        self.fields = fields
        self.encoder = encoder
        self.standardize = standardize
        self.stable = stable
        self.bounded = bounded
        self.max_time = max_time
        self.refine = refine
        self.integrator = integrator
        self.max_steps = max_steps
        self.threshold = threshold
        self.random_state = random_state
        self.device = device

    def fit(self, X: ArrayLike, y: object = None) -> OrbitManifold:
        """Split the points (n, d) by `split_of`, fit, and measure the test split."""
        settings = Settings.of(self.get_params(deep=False))
        points = self._points(X, reset=True)
        check_size(settings.dim, *points.shape)
        splits = split_of(points, settings.seed)
        train, validation, test = (points[splits == index] for index in range(3))
        self._fit(ArrayStream(train, validation, settings.seed), settings, 0, None)
        if len(test):
            self.test_error_ = float(self._errors(test).mean())
            self.pca_error_ = float(self._pca_errors(test).mean())
        return self

    def fit_stream(
        self, cloud: PointStream, start: int = 0, checkpoint: Checkpoint | None = None
    ) -> OrbitManifold:
        """Make the independent start numbered `start`, resuming from `checkpoint` if it can."""
        self._fit(cloud, Settings.of(self.get_params(deep=False)), start, checkpoint)
        self.__dict__.pop("feature_names_in_", None)
        return self

    def _fit(
        self, cloud: PointStream, settings: Settings, start: int, checkpoint: Checkpoint | None
    ) -> None:
        with torch.inference_mode(False):
            outcome, self.dim_errors_ = fit_stream(cloud, settings, start, checkpoint)
        self._model, self._pca, self._times = outcome.model, outcome.pca, outcome.times
        self.dim_, self.n_features_in_ = outcome.pca.basis.shape
        self.status_, self.radius_ = outcome.status, cloud.moments.radius
        self.train_error_, self.validation_error_ = outcome.train_error, outcome.validation_error
        self.flow_error_, self.history_ = outcome.flow_error, outcome.history
        self.test_error_ = self.pca_error_ = None
        if self.status_ == "pca_fallback":
            message = "no orbit beat PCA on the validation points, so the fit is PCA's subspace."
            warnings.warn(message, PcaFallbackWarning, stacklevel=3)

    @property
    def origin_(self) -> np.ndarray:
        """ξ, of shape (d,)."""
        return self.inverse_transform(np.zeros((1, self.dim_)))[0]

    @property
    def time_range_(self) -> np.ndarray:
        """T₀ and T₁ of each flow, of shape (2, m)."""
        return torch.stack(self._model.limits).double().cpu().numpy()

    @property
    def _n_features_out(self) -> int:
        return self.dim_

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The times (n, m) of points (n, d)."""
        points = self._points(X)
        return self._model.encode(points, self.refine)

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """The points (n, d) at times (n, m), which are first clamped to `time_range_`."""
        times = self._checked_times(X)
        return self._model.decode(times, self.integrator)

    def reconstruction_error(self, X: ArrayLike) -> np.ndarray:
        """Each point's distance |x − G(x)|."""
        return self._errors(self._points(X))

    def pca_reconstruction_error(self, X: ArrayLike) -> np.ndarray:
        """The same for PCA with as many components, fitted to the same points."""
        return self._pca_errors(self._points(X))

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Minus each point's error, so that anomalies score lowest."""
        return -self.reconstruction_error(X)

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Minus the mean error."""
        return float(self.score_samples(X).mean())

    def sample(self, n_samples: int = 1, random_state: int | None = None) -> np.ndarray:
        """New points (n_samples, d) on the manifold, spread as the training points are."""
        check_is_fitted(self, "dim_")
        generator, known = np.random.default_rng(seed_of(random_state)), self._times
        # Moving towards a near neighbour, unlike adding noise, stays out of holes and gaps.
        near = KDTree(known).query(known, k=np.arange(2, min(len(known), 5) + 1))[1]
        rows = generator.integers(len(known), size=n_samples)
        moves = known[near[rows, generator.integers(near.shape[1], size=n_samples)]] - known[rows]
        return self.inverse_transform(known[rows] + generator.random((n_samples, 1)) * moves)

    def tangents(self, times: ArrayLike) -> np.ndarray:
        """∂g/∂t_j (n, m, d) at times (n, m): field j, pushed forward by the later flows."""
        checked = self._checked_times(times)
        return self._model.frame.stretch(self._model.tangents(checked))

    def tangent_spaces(self, times: ArrayLike, tolerance: float = 1e-3) -> np.ndarray:
        """Orthonormal rows (n, m, d) that span `tangents`; rows beyond their rank are zero."""
        checked = self._checked_times(times)
        return geometry.tangent_spaces(self._model, checked, tolerance)

    def is_immersion(self, times: ArrayLike, tolerance: float = 1e-3) -> np.ndarray:
        """Whether the tangents' least singular value exceeds `tolerance` times their largest."""
        checked = self._checked_times(times)
        return geometry.ranks(self._model, checked, tolerance) == self.dim_

    def orbit_dimension(self, depth: int = 3, tolerance: float = 1e-3) -> int:
        """The rank at ξ of the fields and their Lie brackets, which may exceed `dim_`."""
        check_is_fitted(self, "dim_")
        decoder = self._model.decoder
        origin = decoder.origin.data.cpu().numpy()
        return brackets.orbit_dimension(list(decoder.fields), origin, depth, tolerance)

    def steering_path(self, point: ArrayLike, samples: int = 50) -> geometry.SteeringPath:
        """The flows from ξ to the reconstruction of one point (d,), at `samples` places each."""
        if np.ndim(point) != 1 or not isinstance(samples, Integral) or samples < 2:
            raise InputError(
                f"the point has shape {np.shape(point)} and samples={samples!r}. "
                "Give one point of shape (d,), and at least 2 samples."
            )
        target = self._points(np.asarray(point)[None])
        times = self._model.encode(target, self.refine)[0]
        return geometry.steering_path(self._model, target[0], times, samples, self.integrator)

    def risk_bound(
        self, X: ArrayLike, confidence: float = 0.95, ceiling: float | None = None
    ) -> RiskBound:
        """Bound the mean of min(error, ceiling), from independent points that the fit never saw.

        The ceiling is twice `radius_` unless given.
        """
        errors = self.reconstruction_error(X)
        return held_out_bound(errors, 2 * self.radius_ if ceiling is None else ceiling, confidence)

    def save(self, path: str | os.PathLike[str] | Location) -> None:
        """Write one safetensors file, to a local path or a URI."""
        check_is_fitted(self, "dim_")
        Location.of(path).write(saving.dump(self))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str] | Location,
        device: str | torch.device = "cpu",
        fields: Sequence[nn.Module] = (),
    ) -> OrbitManifold:
        """Read what `save` wrote. A fit of your own modules needs them again, as `fields`."""
        location, orbit = Location.of(path), cls(device=device)
        where = device_of(device)
        try:
            saving.restore(orbit, location.read(), fields, where)
        except (FileNotFoundError, IsADirectoryError):
            raise InputError(f"{location}: no such file. Give a file that a fit wrote.") from None
        except ValueError as error:
            raise InputError(f"{location}: {error}") from None
        return orbit

    def _errors(self, points: np.ndarray) -> np.ndarray:
        return self._model.errors(points, self.refine, self.integrator)

    def _pca_errors(self, points: np.ndarray) -> np.ndarray:
        blocks = np.array_split(points, 1 + points.size // 2**21)
        return np.concatenate([self._pca.error(block) for block in blocks])

    def _points(self, X: Any, reset: bool = False) -> np.ndarray:
        if not reset:
            check_is_fitted(self, "dim_")
        try:
            with warnings.catch_warnings():
                # A manifold fitted from a file has column names, and is then given plain arrays.
                warnings.filterwarnings("ignore", "X does not have valid feature names")
                return validate_data(self, X, reset=reset, dtype=np.float64, ensure_min_samples=0)
        except ValueError as error:
            cause = str(error).partition("\n")[0].rstrip(".:")
            raise InputError(f"{cause}. Give finite numbers, one row a point.") from None

    def _checked_times(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "dim_")
        remedy = f"Give finite times of shape (n, {self.dim_})."
        try:
            times = check_array(X, dtype=np.float64, ensure_min_samples=0)
        except ValueError as error:
            raise InputError(f"{str(error).splitlines()[0].rstrip('.:')}. {remedy}") from None
        if times.shape[1] != self.dim_:
            raise InputError(f"the times have {times.shape[1]} columns. {remedy}")
        return times
