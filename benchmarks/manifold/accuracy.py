"""Relative error of orbits, beside PCA and an autoencoder."""

from collections.abc import Iterator
from functools import partial

from benchmarks.manifold.clouds import DIMS, available, cloud, embedded
from benchmarks.manifold.peer import trained_peer
from benchmarks.table import Row, timed
from orbitlib.manifold import OrbitManifold

_EXACT_ORBITS = ("helix", "sphere", "torus")


def _times(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):,g}×"


def rows(device: str, quick: bool) -> Iterator[Row]:
    cases = [(name, "mlp") for name in available()] + [(name, "affine") for name in _EXACT_ORBITS]
    peers = {}
    for name, fields in cases[:: 3 if quick else 1]:
        orbit = OrbitManifold(DIMS[name], fields=fields, device=device)
        points = cloud(name, 0)
        seconds = timed(partial(orbit.fit, points))
        error = orbit.test_error_ / orbit.radius_
        if name not in peers:
            peers[name] = trained_peer(points, DIMS[name], 0, device)
        peer, peer_seconds = peers[name]
        yield Row(
            f"Error on the {name}, {fields} fields: {error:.2g} in {seconds:.0f} s",
            f"the autoencoder: {peer:.2g} in {peer_seconds:.0f} s",
            f"{_times(peer / error)} lower" if error < peer else f"{_times(error / peer)} higher",
            f"PCA {orbit.pca_error_ / orbit.radius_:.2f}; "
            f"flow error {orbit.flow_error_ / orbit.radius_:.0e}",
        )


def seed_rows(device: str, quick: bool) -> Iterator[Row]:
    """The worst of three seeds, each as it is and turned into 50 dimensions."""
    for name in available():
        errors, seconds, flow_errors = {False: [], True: []}, [], []
        for seed in range(1 if quick else 3):
            for turned, found in errors.items():
                points = embedded(cloud(name, seed), seed) if turned else cloud(name, seed)
                orbit = OrbitManifold(DIMS[name], random_state=seed, device=device)
                seconds.append(timed(partial(orbit.fit, points)))
                found.append(orbit.test_error_ / orbit.radius_)
                flow_errors.append(orbit.flow_error_ / orbit.radius_)
        yield Row(
            f"The {name}: {min(errors[False]):.2g} to {max(errors[False]):.2g}",
            f"in 50 dimensions: {min(errors[True]):.2g} to {max(errors[True]):.2g}",
            f"at most {max(seconds):.0f} s",
            f"flow error at most {max(flow_errors):.0e}",
        )
