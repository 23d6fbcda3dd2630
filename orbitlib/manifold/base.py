"""What `OrbitManifold` and `OrbitAtlas` share."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from orbitlib.errors import InputError, first_line
from orbitlib.locations import Location
from orbitlib.manifold.fit.phases import check_size
from orbitlib.manifold.model.archive import nested, pack, unpack, within
from orbitlib.manifold.model.frame import Frame, distances
from orbitlib.manifold.sides import Sides, normals_of
from orbitlib.manifold.splits import METHOD_VERSION, split_of

File = str | os.PathLike[str] | Location


class Projection(NamedTuple):
    """`charts` is None for one orbit, and `signed_errors` unless it is a surface in 3-D."""

    times: np.ndarray
    charts: np.ndarray | None
    nearest: np.ndarray
    errors: np.ndarray
    signed_errors: np.ndarray | None


class ManifoldEstimator(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """A fitted manifold. Lengths are in the input's units, and `crs_` is its reference system."""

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
    )
    """The attributes that a saved file's header holds, less their final underscore."""
    _pca: Frame
    _sides: Sides | None = None
    dim_: int
    radius_: float
    test_error_: float | None
    pca_error_: float | None
    crs_: str | None = None

    def _encode(self, points: np.ndarray) -> tuple[np.ndarray, Any]:
        """The times, and the charts if there are any."""
        raise NotImplementedError

    def _decode(self, times: np.ndarray, charts: Any) -> np.ndarray:
        raise NotImplementedError

    def _linearise(self, times: np.ndarray, charts: Any) -> tuple[np.ndarray, np.ndarray]:
        """The points (n, d), and the tangents (n, m, d) there."""
        raise NotImplementedError

    def _spread(self) -> tuple[np.ndarray, Any]:
        """The times and charts of places all over the manifold."""
        raise NotImplementedError

    def _mesh_pieces(self) -> Iterable[tuple[np.ndarray, Any, np.ndarray]]:
        """Vertices' times and charts, and triangles that run anticlockwise in the times."""
        raise NotImplementedError

    @property
    def _n_features_out(self) -> int:
        return self.dim_

    def transform(self, X: ArrayLike) -> np.ndarray:
        """The times (n, m) of points (n, d)."""
        return self._encode(self._points(X))[0]

    def project(self, X: ArrayLike) -> Projection:
        """All that is known of each point, from one search."""
        points = self._points(X)
        times, charts = self._encode(points)
        if (self.dim_, self.n_features_in_) != (2, 3):
            nearest = self._decode(times, charts)
            return Projection(times, charts, nearest, distances(points, nearest), None)
        nearest, tangents = self._linearise(times, charts)
        errors, normals = distances(points, nearest), self._outward(nearest, tangents)
        signed = np.copysign(errors, ((points - nearest) * normals).sum(axis=1))
        return Projection(times, charts, nearest, errors, signed)

    def _outward(self, places: np.ndarray, tangents: np.ndarray) -> np.ndarray:
        self._sides = self._sides or Sides(*self._linearise(*self._spread()))
        return self._sides.outward(places, tangents)

    def signed_error(self, X: ArrayLike) -> np.ndarray:
        """Each point's distance from a surface in three dimensions: positive above terrain, or
        outside a closed surface."""
        if (signed := self.project(X).signed_errors) is None:
            raise InputError("only a surface has sides. Fit dim=2 to three coordinates.")
        return signed

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        """A surface as vertices (v, d) and triangles (t, 3), which face its positive side."""
        vertices, triangles = zip(*self.mesh_pieces(), strict=True)
        starts = np.cumsum([0, *map(len, vertices[:-1])])
        return np.concatenate(vertices), np.concatenate(list(map(np.add, triangles, starts)))

    def mesh_pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A surface's vertices and triangles, as in `mesh`, a few charts at a time."""
        check_is_fitted(self, "dim_")
        if self.dim_ != 2:
            raise InputError(f"a mesh is of a surface, and this has dim={self.dim_}. Fit dim=2.")
        for times, charts, triangles in self._mesh_pieces():
            vertices, tangents = self._linearise(times, charts)
            if vertices.shape[1] == 3:
                facing = (self._outward(vertices, tangents) * normals_of(tangents)).sum(axis=1)
                is_reversed = np.bincount(charts, facing)[charts[triangles[:, :1]]] < 0
                triangles = np.where(is_reversed, triangles[:, ::-1], triangles)
            yield vertices, triangles

    def reconstruction_error(self, X: ArrayLike) -> np.ndarray:
        """Each point's distance |x − G(x)|."""
        batches = self._batches(X)
        return np.concatenate([distances(x, self._decode(*self._encode(x))) for x in batches])

    def pca_reconstruction_error(self, X: ArrayLike) -> np.ndarray:
        """Each point's distance from PCA's subspace of the same dimension and training points."""
        return np.concatenate([self._pca.error(batch) for batch in self._batches(X)])

    def score_samples(self, X: ArrayLike) -> np.ndarray:
        """Minus each point's error, so that anomalies score lowest."""
        return -self.reconstruction_error(X)

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Minus the mean error."""
        return float(self.score_samples(X).mean())

    def _split(self, X: ArrayLike, dim: int | None, seed: int) -> list[np.ndarray]:
        """The training, validation and test points of a new fit."""
        points = self._points(X, reset=True)
        check_size(dim, *points.shape)
        splits = split_of(points, seed)
        return [points[splits == index] for index in range(3)]

    def _batches(self, X: ArrayLike) -> list[np.ndarray]:
        points = self._points(X)
        return np.array_split(points, 1 + points.size // 2**21)

    def _points(self, X: Any, reset: bool = False) -> np.ndarray:
        if not reset:
            check_is_fitted(self, "dim_")
        try:
            with warnings.catch_warnings():
                # A manifold fitted from a file has column names, and is then given plain arrays.
                warnings.filterwarnings("ignore", "X does not have valid feature names")
                return validate_data(self, X, reset=reset, dtype=np.float64, ensure_min_samples=0)
        except ValueError as error:
            cause = first_line(error).rstrip(".:")
            raise InputError(f"{cause}. Give finite numbers, one row a point.") from None

    def _checked_times(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "dim_")
        remedy = f"Give finite times of shape (n, {self.dim_})."
        try:
            times = check_array(X, dtype=np.float64, ensure_min_samples=0)
        except ValueError as error:
            raise InputError(f"{first_line(error).rstrip('.:')}. {remedy}") from None
        if times.shape[1] != self.dim_:
            raise InputError(f"the times have {times.shape[1]} columns. {remedy}")
        return times

    def _write(self, path: File, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        """Save these with what all fits have: parameters, results, column names and PCA."""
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
        Location.of(path).write(pack(self._KIND, header, arrays | nested("pca", vars(self._pca))))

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
