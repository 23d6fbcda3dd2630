"""`OrbitManifold`, the scikit-learn transformer."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from torch import nn

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.manifold.estimator import File, ManifoldEstimator
from orbitlib.manifold.options import FitOptions, device_of
from orbitlib.manifold.orbit.fit.phases import fit_stream
from orbitlib.manifold.orbit.model.reconstruction import Reconstruction
from orbitlib.manifold.orbit.model.waves import AffineModel, model_of
from orbitlib.manifold.orbit.orbit import Orbit
from orbitlib.manifold.sides import has_one_height
from orbitlib.manifold.splits import BEHIND_LOCAL_PCA
from orbitlib.manifold.stream import ArrayStream, PointStream, SavedState
from orbitlib.manifold.theory import geometry
from orbitlib.manifold.theory.bounds import RiskBound, held_out_bound
from orbitlib.manifold.yardsticks import is_behind_local_pca


class PcaFallbackWarning(UserWarning):
    """No curved manifold beat PCA on the validation points, so the fit is PCA's subspace."""


@dataclass(eq=False, repr=False)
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
        threshold: The relative validation error at which `dim="auto"` is content with fewer flows.
        random_state: Seeds the splits and the fit.
        device: "cpu", "cuda" or "auto".
    """

    _KIND = "orbit manifold"

    dim: int | str = 2
    _: KW_ONLY
    fields: str | Sequence[nn.Module] = "mlp"
    encoder: str = "mlp"
    standardize: bool = False
    stable: bool = False
    bounded: bool = False
    max_time: float | None = None
    refine: bool | None = None
    integrator: str = "rk4"
    max_steps: int | None = None
    threshold: float = 0.02
    random_state: int | np.random.RandomState | None = 0
    device: str | torch.device = "cpu"

    def fit(self, X: ArrayLike, y: object = None) -> OrbitManifold:
        """Split the points (n, d) by `split_of`, fit, and measure the test split."""
        options = FitOptions.of(self.get_params(deep=False))
        train, validation, test = self._split(X, options.dim, options.seed)
        cloud = ArrayStream(train, validation, options.seed)
        self._fit(cloud, options, 0, None)
        if len(test):
            self._measure(test, self.reconstruction_error(test))
        if self.status_ == "fitted" and is_behind_local_pca(self, cloud.shard(0)[:8192], test):
            self.status_ = BEHIND_LOCAL_PCA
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
        # No chart here has to be level, so walls under a fifth of the points do no harm.
        is_terrain = fitted.pca.basis.shape == (2, 3) and has_one_height(cloud.shard(0), 0.2)
        self._orbit = Orbit(fitted.model, fitted.times, self.refine, self.integrator, is_terrain)
        self._pca, self.fields_, self.history_ = fitted.pca, options.family, fitted.history
        self.dim_, self.n_features_in_ = fitted.pca.basis.shape
        self.train_error_, self.validation_error_ = fitted.train_error, fitted.validation_error
        self.status_, self.flow_error_ = fitted.status, fitted.flow_error
        self.radius_, self.test_error_, self.pca_error_ = cloud.moments.radius, None, None
        if self.status_ == "pca_fallback":
            message = "no orbit beat PCA on the validation points, so the fit is PCA's subspace."
            warnings.warn(message, PcaFallbackWarning, stacklevel=3)

    @property
    def manifold_(self) -> Orbit:
        check_is_fitted(self, "dim_")
        if (self._orbit.refine, self._orbit.integrator) != (self.refine, self.integrator):
            self._orbit = replace(self._orbit, refine=self.refine, integrator=self.integrator)
        return self._orbit

    @property
    def _model(self) -> Reconstruction:
        return self.manifold_.model

    @property
    def origin_(self) -> np.ndarray:
        """ξ, of shape (d,)."""
        return self.inverse_transform(np.zeros((1, self.dim_)))[0]

    @property
    def time_range_(self) -> np.ndarray:
        """T₀ and T₁ of each flow, of shape (2, m)."""
        return torch.stack(self._model.limits).double().cpu().numpy()

    @property
    def periods_(self) -> np.ndarray:
        """The time (m,) in which each flow carries the cloud once round; NaN if it does not."""
        return self._model.periods

    def inverse_transform(self, X: ArrayLike) -> np.ndarray:
        """The points (n, d) at times (n, m). A flow without a period stops at `time_range_`."""
        return self.manifold_.decode(self._checked_times(X))

    def tangents(self, times: ArrayLike) -> np.ndarray:
        """∂g/∂t_j (n, m, d) at times (n, m): field j, pushed forward by the later flows."""
        return self._model.frame.stretch(self._model.tangents(self._checked_times(times)))

    def tangent_spaces(self, times: ArrayLike, tolerance: float = 1e-3) -> np.ndarray:
        """Orthonormal rows (n, m, d) that span `tangents`; rows beyond their rank are zero."""
        tangents = self._model.tangents(self._checked_times(times))
        _, values, axes = np.linalg.svd(tangents, full_matrices=False)
        bases = np.linalg.qr(self._model.frame.stretch(axes).mT)[0].mT
        return bases * (values > tolerance * values[:, :1])[:, :, None]

    def is_immersion(self, times: ArrayLike, tolerance: float = 1e-3) -> np.ndarray:
        """Whether the tangents' least singular value exceeds `tolerance` times their largest."""
        checked = self._checked_times(times)
        # In working coordinates, so that under `standardize` no column's unit decides it.
        values = np.linalg.svd(self._model.tangents(checked), compute_uv=False)
        return values[:, -1] > tolerance * values[:, 0]

    def orbit_dimension(self, depth: int = 3, tolerance: float = 1e-3) -> int:
        """The rank at ξ of the fields and their Lie brackets, which may exceed `dim_`."""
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
        times, dim = self.manifold_.encode(target)[0][0], self.dim_
        done, flowing = np.tri(dim, k=-1)[:, None], np.eye(dim)[:, None]
        shares = done + flowing * np.linspace(0, 1, samples)[:, None]
        legs = self.manifold_.decode((shares * times).reshape(-1, dim)).reshape(dim, samples, -1)
        return geometry.SteeringPath(times, legs, float(np.linalg.norm(legs[-1, -1] - target)))

    def risk_bound(
        self, X: ArrayLike, confidence: float = 0.95, ceiling: float | None = None
    ) -> RiskBound:
        """Bound the mean of min(error, ceiling), from independent points that the fit never saw.

        The ceiling is twice `radius_` unless given.
        """
        errors = self.reconstruction_error(X)
        return held_out_bound(errors, 2 * self.radius_ if ceiling is None else ceiling, confidence)

    def _content(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        errors = list(self.dim_errors_.items())
        header = {"history": self.history_, "dim_errors": errors, "is_terrain": self.is_terrain}
        header |= {"format_version": 3} if isinstance(self._model, AffineModel) else {}
        return header, self._model.arrays() | {"times": self._orbit.times}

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
            model = model_of(arrays, family, fields, where)
        except RuntimeError:
            raise InputError(
                f"{file}: its weights do not fit these fields. Pass the same modules."
            ) from None
        orbit._orbit = Orbit(
            model, arrays["times"], orbit.refine, orbit.integrator, header.get("is_terrain")
        )
        orbit.fields_, orbit.dim_errors_ = str(orbit.fields), dict(header["dim_errors"])
        orbit.history_ = [tuple(row) for row in header["history"]]
        return orbit.set_params(fields=fields) if fields else orbit
