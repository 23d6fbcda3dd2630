"""Nodes that declare GPUs to Ray. No test here needs a real one."""

import contextlib

import pytest
import torch

from orbitlib.errors import OrbitError
from tasks.cluster.dispatcher import run_shards
from tasks.cluster.placement import Placement, place
from tasks.cluster.workload import Compute, Workload
from tasks.fit.settings import FitJob
from tests.servers import wait_for
from tests.tasks import works


@contextlib.contextmanager
def gpu_node(cluster, gpus):
    node = cluster.add(num_gpus=gpus, num_cpus=0)
    try:
        yield
    finally:
        cluster.kill(node)
        wait_for(lambda: not Placement(Compute(), "cuda", 1).capacity())


@pytest.mark.skipif(torch.cuda.is_available(), reason="torch can use this machine's GPU")
def test_a_gpu_that_torch_cannot_use_leaves_auto_the_cpus_and_fails_cuda(cluster):
    workload = Workload("Using", "items", works.use_torch)
    with gpu_node(cluster, 1):
        compute = Compute()
        outcome = run_shards(workload, [0, 1], place(compute))
        assert (sorted(outcome.results), outcome.devices) == ([(0, "cpu"), (1, "cpu")], {"cpu"})
        assert place(compute).device == "cpu"
        fit = FitJob(clouds="in", out="out", dim=1)
        assert (place(fit.compute).device, place(Compute()).device) == ("cpu", "cuda")
        with pytest.raises(OrbitError, match=r"torch cannot use it.*no other GPU works"):
            run_shards(workload, [0], place(Compute(device="cuda")))


def test_a_card_that_keeps_faulting_is_retired_and_its_neighbour_does_the_work(
    cluster, tmp_path, caplog
):
    workload = Workload("Faulting", "items", works.fault_on, (tmp_path, ["0"]), may_reject=True)
    with gpu_node(cluster, 2):
        outcome = run_shards(workload, range(30), place(compute := Compute(device="cuda")))
        later = run_shards(workload, range(10), place(compute))
    assert (sorted(item for item, _ in outcome.results), outcome.killers) == ([*range(30)], [])
    assert {gpu for _, (gpu, _) in outcome.results} == {"1"}
    assert [result for _, result in later.results] == [("1", True)] * 10
    assert works.attempts(tmp_path, "fault") == 3  # each in a new process
    assert "illegal memory access was encountered). It gets no more work" in caplog.text
