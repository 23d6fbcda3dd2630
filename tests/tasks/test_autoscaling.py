"""What an autoscaler would see. The tests report its node types to Ray, as it does itself."""

import contextlib

import pytest
import ray
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from tasks.lyapunov import SIZING
from tasks.placement import Compute, Placement, place
from tasks.shards import Stage, run_shards
from tests.servers import wait_for
from tests.tasks import works

pytestmark = pytest.mark.usefixtures("cluster")
GPU_TYPE, CPU_TYPE = {"CPU": 4, "GPU": 1}, {"CPU": 8}


@contextlib.contextmanager
def offered(*types):
    def report(types):
        groups = [{"resources": resources, "max_count": 256} for resources in types]
        config = autoscaler_pb2.ClusterConfig(node_group_configs=groups)
        internal_kv_get_gcs_client().report_cluster_config(config.SerializeToString())

    report(types)
    try:
        yield
    finally:
        report([])


def test_cpu_work_stays_off_gpu_nodes_if_an_autoscaler_has_others(cluster, tmp_path):
    node, compute = cluster.add(num_gpus=1, num_cpus=4), Compute(device="cpu")
    try:
        assert place(compute).capacity() == 6
        with offered(GPU_TYPE):
            assert place(compute).capacity() == 6
        with offered(GPU_TYPE, CPU_TYPE):
            stage = Stage("Meeting", "items", works.meet, (tmp_path, 2))
            uses = run_shards(stage, range(40), place(compute)).results
        assert len({use.node for _, use in uses} - {node.node_id}) == 2
        assert node.node_id not in {use.node for _, use in uses}
    finally:
        cluster.kill(node)
        wait_for(lambda: not Placement(Compute(), "cuda", 1).capacity())


def gpus_asked_for():
    reply = internal_kv_get_gcs_client().get_cluster_resource_state()
    state = autoscaler_pb2.GetClusterResourceStateReply.FromString(reply).cluster_resource_state
    waiting = state.pending_resource_requests
    return sum(each.count * each.request.resources_bundle.get("GPU", 0) for each in waiting)


def test_the_whole_backlog_is_asked_for_before_any_gpu_has_joined(monkeypatch):
    class Enough(Exception):
        pass

    def capacity(placement):
        if gpus_asked_for() >= 256:
            raise Enough
        return really(placement)

    with offered(GPU_TYPE):
        placement, really = place(Compute(node_wait=60.0)), Placement.capacity
    assert "GPU" not in ray.cluster_resources()
    monkeypatch.setattr(Placement, "capacity", capacity)
    stage = Stage("Waiting", "images", works.square, sizing=SIZING["cuda"])
    with pytest.raises(Enough):
        run_shards(stage, range(14_000_000), placement)
    wait_for(lambda: not gpus_asked_for())
