import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared_data():
    """Other people's data, which the project does not ship."""
    if not os.environ.get("ORBIT_TEST_DATA"):
        pytest.skip("ORBIT_TEST_DATA is not set")
    return Path(os.environ["ORBIT_TEST_DATA"]).resolve()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
