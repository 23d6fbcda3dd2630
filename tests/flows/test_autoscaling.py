"""The installed command on a cluster that Ray's own autoscaler has scaled to zero."""

import pytest
import torch

from tests.autoscaler import autoscaled_cluster
from tests.pictures import samples, write_folders
from tests.servers import wait_for


@pytest.mark.skipif(torch.cuda.is_available(), reason="its GPU node must have no real GPU")
def test_jobs_get_their_kind_of_node_and_idle_nodes_leave(bare_orbit, spawn, small, tmp_path):
    images, out = write_folders(tmp_path / "in", samples(4)), tmp_path / "out"
    with autoscaled_cluster() as cluster:

        def run(*flags):
            where = ["--out", out, "--ray-address", cluster.address, "--workers", 1]
            driver = spawn("lyapunov", images, *small, *where, *flags, PREFECT_HOME=str(tmp_path))
            assert driver.wait(400) == 0, driver.log.read_text()
            return driver.log.read_text()

        assert cluster.nodes() == []
        run("--device", "cpu")
        assert cluster.nodes(alive=False) == ["spot-cpu"]
        wait_for(lambda: not cluster.nodes())

        # `auto` asks for GPU nodes. Torch can use none, so after three the job takes CPUs, while
        # the last of those nodes is still there with four free CPUs of its own.
        log = run("--recompute")
        assert "Computing on cuda" in log
        assert "No GPU works" in log
        assert cluster.nodes(alive=False) == ["spot-cpu"] * 2 + ["spot-gpu"] * 3
        assert bare_orbit.last_run(out, "device, computed") == ("cpu", 4)
        wait_for(lambda: not cluster.nodes())
