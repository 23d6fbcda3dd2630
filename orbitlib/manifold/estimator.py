"""What `OrbitManifold` and `OrbitAtlas` share."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from orbitlib.errors import InputError, first_line
from orbitlib.files.locations import Location
from orbitlib.manifold.archive import nested, pack, unpack, within
from orbitlib.manifold.fitted import Piece, Projection, joined
from orbitlib.manifold.frame import Frame, distances
from orbitlib.manifold.orbit.fit.phases import check_size
from orbitlib.manifold.sides import Sides, normals_of
from orbitlib.manifold.splits import METHOD_VERSION, split_of

File = str | os.PathLike[str] | Location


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
    _sides: Sides | None = None
    status_: str
    dim_: int
    radius_: float
    test_error_: float | None
    pca_error_: float | None
    crs_: str | None = None
    input_crs_: str | None = None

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
        return self._project(self._points(X))

    def _project(self, points: np.ndarray) -> Projection:
        times, charts = self._encode(points)
        if (self.dim_, self.n_features_in_) != (2, 3):
            nearest = self._decode(times, charts)
            return Projection(times, charts, nearest, distances(points, nearest))
        nearest, tangents = self._linearise(times, charts)
        errors, normals = distances(points, nearest), self._known_sides.outward(nearest, tangents)
        rises = ((points - nearest) * normals).sum(axis=1)
        covered = self._known_sides.covers(nearest, rises, errors)
        signed, dz = (
            np.where(covered, np.copysign(errors, rises), np.nan),
            np.full(len(rises), np.nan),
        )
        if self._known_sides.is_terrain:
            dz[covered] = self._drop(points[covered], nearest[covered], normals[covered])
        return Projection(times, charts, nearest, errors, signed, covered, dz)

    def _drop(self, points: np.ndarray, nearest: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Heights above terrain, by Newton's method down each vertical."""
        under, rows = points.copy(), np.arange(len(points))
        for _ in range(3):
            steps = ((under[rows] - nearest) * normals).sum(axis=1) / np.maximum(
                normals[:, 2], 0.05
            )
            under[rows, 2] -= steps
            if not len(rows := rows[np.abs(steps) > 1e-3 * self.radius_]):
                break
            nearest, tangents = self._linearise(*self._encode(under[rows]))
            normals = self._known_sides.outward(nearest, tangents)
        return points[:, 2] - under[:, 2]

    @property
    def _known_sides(self) -> Sides:
        self._sides = self._sides or Sides(*self._linearise(*self._spread()))
        return self._sides

    @property
    def is_terrain(self) -> bool:
        """Whether it is a surface with one height at each place."""
        return (self.dim_, self.n_features_in_) == (2, 3) and self._known_sides.is_terrain

    def signed_error(self, X: ArrayLike) -> np.ndarray:
        """Each point's distance from a surface in three dimensions: positive above terrain, or
        outside a closed surface. It is NaN for a point outside the scan."""
        if (signed := self.project(X).signed_errors) is None:
            raise InputError("only a surface has sides. Fit dim=2 to three coordinates.")
        return signed

    def mesh(self) -> tuple[np.ndarray, np.ndarray]:
        """A surface as vertices (v, d) and triangles (t, 3), which face its positive side."""
        vertices, triangles = map(np.concatenate, zip(*self.joined_mesh(), strict=True))
        return vertices, triangles

    def mesh_pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The mesh in pieces that each stand alone, for a surface too large for memory."""
        return ((piece.vertices, piece.triangles) for piece in self._checked_pieces())

    def joined_mesh(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The mesh as further vertices, and triangles that number all the vertices so far."""
        return joined(self._checked_pieces())

    def _checked_pieces(self) -> Iterator[Piece]:
        check_is_fitted(self, "dim_")
        if self.dim_ != 2:
            raise InputError(f"a mesh is of a surface, and this has dim={self.dim_}. Fit dim=2.")
        return self.pieces()

    def pieces(self, most: float = np.inf) -> Iterator[Piece]:
        """The mesh with each vertex's chart. A blended one has up to about `most` squares."""
        for times, charts, triangles in self._mesh_pieces():
            vertices, tangents = self._linearise(times, charts)
            if vertices.shape[1] == 3:
                facing = (self._known_sides.outward(vertices, tangents) * normals_of(tangents)).sum(
                    1
                )
                is_reversed = np.bincount(charts, facing)[charts[triangles[:, :1]]] < 0
                triangles = np.where(is_reversed, triangles[:, ::-1], triangles)
            yield Piece(vertices, triangles, charts, np.full(len(charts), -1))

    def reconstruction_error(self, X: ArrayLike) -> np.ndarray:
        """Each point's distance |x − G(x)|."""
        return np.concatenate([distances(x, self._nearest(x)) for x in self._batches(X)])

    def _nearest(self, points: np.ndarray) -> np.ndarray:
        return self._decode(*self._encode(points))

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

    def _write(
        self, path: File, header: dict[str, Any], arrays: dict[str, np.ndarray], version: int = 1
    ) -> None:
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
