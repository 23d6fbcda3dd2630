import pytest


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    if request.param == "gcs":
        return request.getfixturevalue("gcs")("store")
    return f"{tmp_path if request.param == 'local' else request.getfixturevalue('bucket')}/store"


@pytest.fixture
def faulty_s3():
    from tests.faulty_s3 import FaultyS3

    return FaultyS3()
