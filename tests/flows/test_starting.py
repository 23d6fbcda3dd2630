"""A private Ray on a busy host, or on one with a GPU that torch cannot use."""

import os
import subprocess
import sys

import pytest
import ray
import torch

from tests.pictures import samples, write_folders

SWEEP = ["ensemble", "--widths", "2", "--variances", "1", "--depth", "5"]
HURRIED = {"RAY_gcs_server_port_wait_time_s": "0"}  # Ray's own start then times out
can_hurry = pytest.mark.skipif(ray.__version__ < "2.58", reason="this Ray cannot be hurried")

_SLOW_TWICE = """
import os, sys, tasks, ray
from flows.cli import main

def init(start=ray.init, tries=[], **options):
    tries.append(options)
    if len(tries) > 2:
        os.environ["RAY_gcs_server_port_wait_time_s"] = "300"
    return start(**options)

ray.init = init
sys.exit(main(sys.argv[1:]))
"""


@can_hurry
def test_a_start_that_times_out_is_tried_again(tmp_path):
    command = [sys.executable, "-c", _SLOW_TWICE, *SWEEP, "--out", tmp_path / "out"]
    environment = os.environ | HURRIED | {"PREFECT_HOME": str(tmp_path)}
    ending = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ending.returncode == 0, ending.stderr
    assert ending.stderr.count("Starting Ray again.") == 2


@can_hurry
def test_a_ray_that_never_starts_ends_in_one_line_and_a_record(spawn, bare_orbit, tmp_path):
    driver = spawn(*SWEEP, "--out", tmp_path / "out", PREFECT_HOME=str(tmp_path), **HURRIED)
    assert driver.wait(400) == 1
    lines = driver.log.read_text().splitlines()
    assert lines[-1].startswith("orbit: Ray did not start in 3 tries")
    assert len(lines) < 10, lines
    assert "failed: Ray did not start" in bare_orbit("runs", tmp_path / "out").out


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
def test_auto_takes_the_cpu_beside_a_gpu_that_only_ray_sees(spawn, bare_orbit, small, tmp_path):
    images, out = write_folders(tmp_path / "in", samples(2)), tmp_path / "out"
    settings = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 1}', "PREFECT_HOME": str(tmp_path)}
    driver = spawn("lyapunov", images, *small, "--out", out, **settings)
    assert driver.wait(400) == 0, driver.log.read_text()
    assert bare_orbit.last_run(out, "device, computed") == ("cpu", 2)
