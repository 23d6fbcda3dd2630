import pytest

from benchmarks.manifold.clouds import cloud
from orbitlib.manifold import OrbitManifold
from tests.manifold.cases import saddle


@pytest.fixture(scope="session")
def helix():
    return OrbitManifold(1).fit(cloud("helix", 0, 2000))


@pytest.fixture(scope="session")
def sphere():
    return OrbitManifold(2, fields="affine").fit(cloud("sphere", 0, 3000))


@pytest.fixture(scope="session")
def surface():
    """A saddle, with MLP fields."""
    return OrbitManifold(2, max_steps=60).fit(saddle())
