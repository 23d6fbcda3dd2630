"""What `OrbitManifold` and `OrbitAtlas` share."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from orbitlib.errors import InputError, first_line
from orbitlib.files.locations import Location
from orbitlib.manifold.archive import nested, pack, unpack, within
from orbitlib.manifold.charts.mesh import MeshPiece, joined, mesh_pieces
from orbitlib.manifold.fitted import Manifold, Projection
from orbitlib.manifold.frame import Frame, distances
from orbitlib.manifold.options import seed_of
from orbitlib.manifold.orbit.fit.phases import check_size
from orbitlib.manifold.splits import METHOD_VERSION, split_of, status_of
from orbitlib.manifold.stream import Rows, batch_rows, in_batches

File = str | os.PathLike[str] | Location

_COMPACT = (np.float64, np.float32, np.float16, np.uint8)
"""Arrays of these types are converted to float64 a batch at a time, and never whole."""


class ManifoldEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A fitted manifold. Lengths are in the input's units.

    `crs_` is the reference system that it lies in, and `input_crs_` that of its files.
    """

    _KIND: str
    _RESULTS: tuple[str, ...] = (
        "status",
        "radius",
        "train_error",
        "validation_error",
        "test_error",
        "pca_error",
        "flow_error",
        "crs",
        "input_crs",
    )
    """The attributes that a saved file's header holds, less their final underscore."""
    _pca: Frame
    status_: str
    dim_: int
    fields_: str
    validation_error_: float | None
    flow_error_: float
    radius_: float
    test_error_: float | None
    pca_error_: float | None
    crs_: str | None = None
    input_crs_: str | None = None
    n_charts_: int | None = None
    vertical_rmse_: float | None = None
    covered_: float | None = None
    calibration_: float | None = None
    history_: Sequence[tuple[int, float, float]] = ()

    @property
    def manifold_(self) -> Manifold:
        """The fit itself, which has the same methods whatever its kind."""
        raise NotImplementedError

    @property
    def _n_features_out(self) -> int:
        return self.dim_

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The times (n, m) of points (n, d)."""
        return self._in_batches(lambda x: self.manifold_.encode(x)[0], X)

    def project(self, X: ArrayLike) -> Projection:
        """All that is known of each point, from one search."""
        return self.manifold_.project(self._points(X))

    @property
    def is_terrain(self) -> bool:
        """Whether it is a surface with one height at each place."""
        return self.manifold_.is_terrain

    @property
    def has_heights(self) -> bool:
        """Whether it gives heights with their errors, as maps and volumes need."""
        return self.manifold_.has_heights

    def sample(self, n_samples: int = 1, random_state: int | None = None) -> np.ndarray:
        """New points (n_samples, d) on the manifold, spread as the training points are."""
        return self.manifold_.sample(n_samples, np.random.default_rng(seed_of(random_state)))

    def signed_error(self, X: ArrayLike) -> np.ndarray:
        """Each point's distance from a surface in three dimensions: positive above terrain, or
        outside a closed surface. It is NaN for a point outside the scan."""
        if (signed := self.project(X).signed_errors) is None:
            raise InputError("only a surface has sides. Fit dim=2 to three coordinates.")
        return signed

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        """A surface as vertices (v, d) and triangles (t, 3), which face its positive side."""
        pieces = list(self.joined_mesh()) or [
            (np.empty((0, self.n_features_in_)), np.empty((0, 3), int))
        ]
        vertices, triangles = map(np.concatenate, zip(*pieces, strict=True))
        return vertices, triangles

    def mesh_pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The mesh in pieces that each stand alone, for a surface too large for memory."""
        return ((piece.vertices, piece.triangles) for piece in self.pieces())

    def joined_mesh(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The mesh as further vertices, and triangles that number all the vertices so far."""
        return joined(self.pieces())

    def pieces(self, most: float = np.inf) -> Iterator[MeshPiece]:
        """The mesh with each vertex's chart, on about `most` vertices if it can be so coarse."""
        if self.manifold_.dim != 2:
            raise InputError(f"a mesh is of a surface, and this has dim={self.dim_}. Fit dim=2.")
        return mesh_pieces(self.manifold_, most)

    def reconstruction_error(self, X: ArrayLike) -> np.ndarray:
        """Each point's distance |x − G(x)|."""
        return self._in_batches(lambda x: distances(x, self.manifold_.nearest(x)), X)

    def pca_reconstruction_error(self, X: ArrayLike) -> np.ndarray:
        """Each point's distance from PCA's subspace of the same dimension and training points."""
        return self._in_batches(lambda x: self._pca.error(x), X)

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Minus each point's error, so that anomalies score lowest."""
        return -self.reconstruction_error(X)

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Minus the mean error."""
        return float(self.score_samples(X).mean())

    def _split(self, X: ArrayLike, dim: int | None, seed: int) -> tuple[Rows, Rows, np.ndarray]:
        """The training, validation and test points of a new fit."""
        points = self._points(X, reset=True, dtype=_COMPACT)
        check_size(dim, *points.shape)
        splits = split_of(points, seed)
        train, validation, test = (Rows(points, np.flatnonzero(splits == n)) for n in range(3))
        return train, validation, test[:]

    def _measure(self, test: np.ndarray, errors: np.ndarray) -> None:
        """Set the figures of the test split from its `errors`, and with them the status."""
        self.test_error_ = float(errors.mean())
        self.pca_error_ = float(self.pca_reconstruction_error(test).mean())
        means = (self.test_error_, self.pca_error_)
        self.status_ = status_of(self.status_, *means, self.radius_, len(test))

    def _in_batches(self, function: Callable[[np.ndarray], np.ndarray], X: ArrayLike) -> np.ndarray:
        points = self._points(X, dtype=_COMPACT)
        size = batch_rows(points.shape[1])
        return in_batches(lambda rows: function(rows.astype(np.float64, copy=False)), size, points)

    def _points(self, X: Any, reset: bool = False, dtype: Any = np.float64) -> np.ndarray:
        if not reset:
            check_is_fitted(self, "dim_")
        try:
            with warnings.catch_warnings():
                # A manifold fitted from a file has column names, and is then given plain arrays.
                warnings.filterwarnings("ignore", "X does not have valid feature names")
                return validate_data(self, X, reset=reset, dtype=dtype, ensure_min_samples=0)
        except ValueError as error:
            cause = first_line(error).rstrip(".:")
            raise InputError(f"{cause}. Give finite numbers, one row a point.") from None

    def _checked_times(self, X: Any, what: str = "times") -> np.ndarray:
        check_is_fitted(self, "dim_")
        remedy = f"Give finite {what} of shape (n, {self.dim_})."
        try:
            times = check_array(X, dtype=np.float64, ensure_min_samples=0)
        except ValueError as error:
            raise InputError(f"{first_line(error).rstrip('.:')}. {remedy}") from None
        if times.shape[1] != self.dim_:
            raise InputError(f"the {what} have {times.shape[1]} columns. {remedy}")
        return times

    def _content(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The header and the arrays that only this kind of fit saves."""
        raise NotImplementedError

    def save(self, path: File) -> None:
        """Write one safetensors file, to a local path or a URI."""
        version, (header, arrays) = 2 if self.has_heights else 1, self._content()
        parameters = self.get_params(deep=False)
        del parameters["device"]
        if isinstance(parameters["random_state"], np.random.RandomState):
            parameters["random_state"] = None
        if not isinstance(parameters.get("fields", ""), str):
            parameters["fields"] = "custom"
        names = getattr(self, "feature_names_in_", None)
        header |= {
            "method_version": METHOD_VERSION,
            "parameters": {name: np.asarray(value).item() for name, value in parameters.items()},
            "results": {n: np.asarray(getattr(self, f"{n}_")).item() for n in self._RESULTS},
            "feature_names": None if names is None else [str(name) for name in names],
        }
        arrays |= nested("pca", vars(self._pca))
        Location.of(path).write(pack(self._KIND, header, arrays, version))

    def _read(self, path: File) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Set the attributes that all saved fits have, and return the header and the arrays."""
        location = Location.of(path)
        try:
            header, arrays = unpack(self._KIND, location.read())
        except (FileNotFoundError, IsADirectoryError):
            raise InputError(f"{location}: no such file. Give a file that a fit wrote.") from None
        except ValueError as error:
            raise InputError(f"{location}: {error}") from None
        self.set_params(**header["parameters"])
        for name, value in header["results"].items():
            setattr(self, f"{name}_", value)
        self._pca = Frame(**within("pca", arrays))
        self.dim_, self.n_features_in_ = self._pca.basis.shape
        if header["feature_names"] is not None:
            self.feature_names_in_ = np.array(header["feature_names"], dtype=object)
        return header, arrays
