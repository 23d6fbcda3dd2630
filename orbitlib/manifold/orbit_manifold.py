"""`OrbitManifold`, the scikit-learn transformer."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from numbers import Integral

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.spatial import Delaunay, KDTree
from sklearn.utils.validation import check_is_fitted
from torch import nn

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.manifold.estimator import File, ManifoldEstimator
from orbitlib.manifold.options import FitOptions, device_of, seed_of
from orbitlib.manifold.orbit.fit.phases import fit_stream
from orbitlib.manifold.orbit.model.reconstruction import Model
from orbitlib.manifold.splits import status_of
from orbitlib.manifold.stream import ArrayStream, PointStream, SavedState
from orbitlib.manifold.theory import geometry
from orbitlib.manifold.theory.bounds import RiskBound, held_out_bound

_MESH_POINTS = 20_000


class PcaFallbackWarning(UserWarning):
    """No curved manifold beat PCA on the validation points, so the fit is PCA's subspace."""


class OrbitManifold(ManifoldEstimator):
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
        refine: Improve each point's times by Gauss–Newton after encoding. By default a fit
            with the "mlp" encoder does, if that lowers its validation error by a twentieth.
        integrator: "rk4", with steps checked against torchdiffeq, or torchdiffeq's "dopri5".
        max_steps: A limit on optimiser steps; by default the validation error ends the fit.
        threshold: The relative validation error that satisfies `dim="auto"`.
        random_state: Seeds the splits and the fit.
        device: "cpu", "cuda" or "auto".
    """

    _KIND = "orbit manifold"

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
        refine: bool | None = None,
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
        options = FitOptions.of(self.get_params(deep=False))
        train, validation, test = self._split(X, options.dim, options.seed)
        self._fit(ArrayStream(train, validation, options.seed), options, 0, None)
        if len(test):
            self.test_error_ = float(self.reconstruction_error(test).mean())
            self.pca_error_ = float(self.pca_reconstruction_error(test).mean())
            errors = (self.test_error_, self.pca_error_)
            self.status_ = status_of(self.status_, *errors, self.radius_, len(test))
        return self

    def fit_stream(
        self, cloud: PointStream, start: int = 0, checkpoint: SavedState | None = None
    ) -> OrbitManifold:
        """Make the independent start numbered `start`, resuming from `checkpoint` if it can."""
        self._fit(cloud, FitOptions.of(self.get_params(deep=False)), start, checkpoint)
        self.__dict__.pop("feature_names_in_", None)
        return self

    def _fit(
        self, cloud: PointStream, options: FitOptions, start: int, checkpoint: SavedState | None
    ) -> None:
        with torch.inference_mode(False):
            fitted, self.dim_errors_ = fit_stream(cloud, options, start, checkpoint)
        self._model, self._pca, self._times = fitted.model, fitted.pca, fitted.times
        self.dim_, self.n_features_in_ = fitted.pca.basis.shape
        self.train_error_, self.validation_error_ = fitted.train_error, fitted.validation_error
        self.status_, self.flow_error_ = fitted.status, fitted.flow_error
        self.history_, self._sides = fitted.history, None
        self.radius_, self.test_error_, self.pca_error_ = cloud.moments.radius, None, None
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

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """The points (n, d) at times (n, m), which are first clamped to `time_range_`."""
        return self._decode(self._checked_times(X))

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
        # In working coordinates, so that under `standardize` no column's unit decides it.
        values = np.linalg.svd(self._model.tangents(checked), compute_uv=False)
        return values[:, -1] > tolerance * values[:, 0]

    def orbit_dimension(self, depth: int = 3, tolerance: float = 1e-3) -> int:
        """The rank at ξ of the fields and their Lie brackets, which may exceed `dim_`."""
        check_is_fitted(self, "dim_")
        decoder = self._model.decoder
        origin = decoder.origin.data.cpu().numpy()
        return geometry.orbit_dimension(list(decoder.fields), origin, depth, tolerance)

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

    def save(self, path: File) -> None:
        """Write one safetensors file, to a local path or a URI."""
        check_is_fitted(self, "dim_")
        header = {"history": self.history_, "dim_errors": list(self.dim_errors_.items())}
        self._write(path, header, self._model.arrays() | {"times": self._times})

    @classmethod
    def load(
        cls, path: File, device: str | torch.device = "cpu", fields: Sequence[nn.Module] = ()
    ) -> OrbitManifold:
        """Read what `save` wrote. A fit of your own modules needs them again, as `fields`."""
        orbit, where = cls(device=device), device_of(device)
        header, arrays = orbit._read(path)
        file, family = Location.of(path), str(orbit.fields)
        if family == "custom" and len(fields) != orbit.dim_:
            raise InputError(
                f"{file}: its {orbit.dim_} fields are a user's own modules. "
                "Pass them to load as fields."
            )
        if family != "custom" and fields:
            raise InputError(f"{file}: it has its own {family} fields. Load it without fields.")
        family = "constant" if orbit.status_ == "pca_fallback" else family
        try:
            orbit._model = Model.from_arrays(arrays, family, fields, where)
        except RuntimeError:
            raise InputError(
                f"{file}: its weights do not fit these fields. Pass the same modules."
            ) from None
        orbit._times, orbit.dim_errors_ = arrays["times"], dict(header["dim_errors"])
        orbit.history_ = [tuple(row) for row in header["history"]]
        return orbit.set_params(fields=fields) if fields else orbit

    def _encode(self, points: np.ndarray) -> tuple[np.ndarray, None]:
        return self._model.encode(points, self.refine), None

    def _decode(self, times: np.ndarray, charts: object = None) -> np.ndarray:
        return self._model.decode(times, self.integrator)

    def _linearise(self, times: np.ndarray, charts: object) -> tuple[np.ndarray, np.ndarray]:
        return self._decode(times), self._model.frame.stretch(self._model.rough_tangents(times))

    def _mesh_pieces(self) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Triangles between training points, without the long ones that would bridge a gap."""
        times = self._times if self._model.landmarks is None else self._model.landmarks
        times = np.unique(times[:_MESH_POINTS].astype(np.float64), axis=0)
        triangles = Delaunay(times / (times.std(axis=0) + 1e-30), qhull_options="QJ").simplices
        corners = self._decode(times)[triangles]
        longest = np.linalg.norm(corners - corners[:, [1, 2, 0]], axis=2).max(axis=1)
        used, kept = np.unique(triangles[longest < 4 * np.median(longest)], return_inverse=True)
        return [(times[used], np.zeros(len(used), int), kept.reshape(-1, 3))]

    def _spread(self) -> tuple[np.ndarray, None]:
        return self._times, None
