import os
import secrets
import shutil
import tempfile
import urllib.request
from pathlib import Path

import pytest

from benchmarks import loopback

# Two processes share the cores. A folder's conftest can import torch before any hook runs.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
# Triton reads this when it is imported. Without a GPU, its kernels then run on CPU tensors.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    """Before Ray, Prefect or an S3 client is imported: the user's own servers are out of reach."""
    home = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    config.add_cleanup(home.cleanup)
    Path(home.name, "ray").mkdir()
    theirs = ("RAY_", "PREFECT_", "AWS_", "ORBIT_NOTIFY", "SLURM")
    for name in [name for name in os.environ if name.startswith(theirs)]:
        del os.environ[name]
    os.environ.update(
        loopback.QUIET,
        PREFECT_HOME=home.name,
        PREFECT_LOGGING_TO_API_WHEN_MISSING_FLOW="ignore",
        RAY_TMPDIR=home.name,
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{loopback.free_port()}",
        AWS_ACCESS_KEY_ID="test-key",
        AWS_SECRET_ACCESS_KEY=secrets.token_hex(12),
        AWS_REGION="us-east-1",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process has all the tests that share Ray and Prefect, so that these start once."""
    for item in items:
        if "cluster" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("servers"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def shared_data():
    """Other people's data, which the project does not ship."""
    if not os.environ.get("ORBIT_TEST_DATA"):
        pytest.skip("ORBIT_TEST_DATA is not set")
    return Path(os.environ["ORBIT_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def s3():
    from tests.servers import s3_server

    with s3_server(os.environ["AWS_ENDPOINT_URL"].rpartition(":")[2]):
        yield os.environ["AWS_ENDPOINT_URL"]


@pytest.fixture
def bucket(s3):
    name = f"lab-{secrets.token_hex(4)}"
    urllib.request.urlopen(urllib.request.Request(f"{s3}/{name}", method="PUT")).close()
    return f"s3://{name}"


@pytest.fixture
def gcs(tmp_path):
    from tests.servers import gcs_server

    with gcs_server(tmp_path) as uri:
        yield uri


@pytest.fixture(scope="session")
def prefect_api():
    from tests.servers import prefect_server

    with prefect_server() as address:
        yield address


@pytest.fixture(scope="session")
def cluster():
    from tests.servers import ray_cluster

    with ray_cluster() as nodes:
        yield nodes
