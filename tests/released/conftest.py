from tests.flows.conftest import bare_orbit, orbit, small, weights  # noqa: F401
