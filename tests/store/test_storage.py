"""What a bucket or a disk does to names, requests and temporary folders."""

import subprocess
import sys
from pathlib import Path

import pytest

from orbitlib.locations import Location
from tests.servers import ROOT, started


@pytest.mark.parametrize("name", ["run #3/a.png", "why?/a.png", "50% #1?.png"])
def test_marks_in_a_key_are_part_of_it(bucket, name):
    (Location.of(bucket) / name).write(b"content")
    assert Location.of(f"{bucket}/{name}").read() == b"content"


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
    from orbitlib.scratch import scratch_folder

    script = "import orbitlib.scratch as s\nwith s.scratch_folder() as f: input(f + '\\n')"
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
