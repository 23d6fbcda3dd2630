"""What a bucket or a disk does to names, requests and temporary folders."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from pyarrow import fs

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from tests.faulty_s3 import FaultyS3
from tests.servers import ROOT, started


@pytest.mark.parametrize("name", ["run #3/a.png", "why?/a.png", "50% #1?.png"])
def test_marks_in_a_key_are_part_of_it(bucket, name):
    (Location.of(bucket) / name).write(b"content")
    assert Location.of(f"{bucket}/{name}").read() == b"content"


def test_an_interrupt_as_an_upload_begins_leaves_no_empty_object():
    def interrupt(request):
        if "uploads" in request.args:
            signal.raise_signal(signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    bucket = FaultyS3()
    with bucket.door() as sound, bucket.door(interrupt) as faulty:
        Location.of(sound("row")).write(b"old")
        with pytest.raises(KeyboardInterrupt):
            Location.of(faulty("row")).write(b"new")
        assert Location.of(sound("row")).read() == b"new"


@pytest.mark.parametrize(
    "uri",
    [
        "s3://lab/a/b.png?region=eu-west-1",
        "gs://anonymous@lab/a/b.png",
        "abfss://lab@account.dfs.core.windows.net/a/b.png",
        "abfs://account.blob.core.windows.net/lab/a/b.png",
        "abfs://account@127.0.0.1:9/lab/a/b.png?enable_tls=false",
        "abfs://account@lab/a/b.png",
        "fsspec+memory:///a/b.png",
    ],
)
def test_a_uri_has_pyarrows_own_path_and_keeps_its_text(uri):
    """Making these clients sends nothing."""
    (storage, path), location = fs.FileSystem.from_uri(uri), Location.of(uri)
    assert (location.path, location.filesystem.type_name) == (path, storage.type_name)
    assert str(location) == uri
    assert str(location.parent / "c") == uri.replace("b.png", "c")


@pytest.mark.parametrize("start", ["hdfs://me@host:8020", "hdfs://", "viewfs://cluster"])
def test_a_name_node_is_no_part_of_the_path(start):
    location = Location.of(f"{start}/a/b?replication=1")
    assert (location.path, str(location.bucket)) == ("/a/b", f"{start}/?replication=1")


@pytest.mark.parametrize(
    "uri",
    [
        "s3://key:hush@lab/a",
        "abfs://account:hush@lab/a",
        "abfs://account@lab/a?sv=2024&sig=hush",
        "abfs://account@lab/a?tenant_id=t&client_id=c&client_secret=hush",
    ],
)
def test_a_secret_in_a_uri_is_refused_and_not_repeated(uri):
    with pytest.raises(InputError, match="credentials in a URI") as caught:
        Location.of(uri)
    assert "hush" not in str(caught.value)


def test_a_bucket_that_asks_to_slow_down_is_asked_again(faulty_s3):
    refusals = []
    with faulty_s3.door(lambda request: refusals.pop() if refusals else None) as uri:
        (file := Location.of(uri("a.png"))).write(b"content")
        refusals += ["503"] * 3
        assert (file.read(), refusals) == (b"content", [])


def test_a_bucket_links_a_file_without_sending_its_bytes(faulty_s3):
    requests = []
    with faulty_s3.door(requests.append) as uri:
        first, second = (Location.of(uri(name)) for name in "ab")
        first.write(content := b"content" * 1000)
        requests.clear()
        first.link_to(second)
        assert [(r.method, r.data, "x-amz-copy-source" in r.headers) for r in requests] == [
            ("PUT", b"", True)
        ]
        first.remove()
        assert second.read() == content


def test_the_temporary_folder_of_a_killed_process_goes_and_a_living_ones_stays():
    from orbitlib.files.scratch import scratch_folder

    script = "import orbitlib.files.scratch as s\nwith s.scratch_folder() as f: input(f + '\\n')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with started(sys.executable, "-c", script, cwd=ROOT, **pipes) as owner:
        theirs = Path(owner.stdout.readline().strip())
        with scratch_folder():
            assert theirs.is_dir()
        owner.kill()
        owner.wait()
    with scratch_folder() as ours:
        assert not theirs.exists()
    assert not Path(ours).exists()
