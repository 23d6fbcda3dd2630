from tests.flows.conftest import bare_orbit, orbit, weights  # noqa: F401
