import contextlib
import errno
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import ray

from orbitlib.errors import InputError, OrbitError
from orbitlib.files.locations import Location
from tasks.cluster.dispatcher import run_shards
from tasks.cluster.placement import Placement, place
from tasks.cluster.policy import Policy, Sizing
from tasks.cluster.workload import Compute, Workload
from tests.servers import wait_for
from tests.tasks import works

pytestmark = pytest.mark.usefixtures("cluster")


def squares(folder, items, may_reject=True, **compute):
    workload = Workload(
        "Squaring", "items", works.square, (folder,), Sizing(2, 2), may_reject=may_reject
    )
    return run_shards(workload, items, place(Compute(**compute)))


def test_a_killer_is_isolated_and_a_storage_error_blames_nobody(tmp_path):
    outcome = squares(tmp_path, [0, "fatal", 1, "flaky", *range(2, 12)])
    assert sorted(outcome.results) == [(n, n * n) for n in range(12)]
    assert outcome.killers == ["fatal"]
    assert works.attempts(tmp_path, "flaky") == 2
    assert [works.attempts(tmp_path, n) for n in range(2, 12)] == [1] * 10


def test_a_stuck_shard_times_out(tmp_path):
    with pytest.raises(OrbitError, match="timing out at stuck"):
        squares(tmp_path, ["stuck"], may_reject=False, shard_timeout=1.0)


def test_a_frozen_worker_is_ended_and_one_on_a_long_shard_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "tasks.cluster.dispatcher.HEARTBEAT_SECONDS", 0.6
    )  # the driver's patience is ten
    workload = Workload("Squaring", "items", works.square, (tmp_path,))
    outcome = run_shards(workload, ["frozen", "long", 3], place(Compute(shard_timeout=2.0)))
    assert (outcome.results, outcome.killers) == ([(3, 9)], [])
    assert [works.attempts(tmp_path, item) for item in ("frozen", "long")] == [2, 1]
    wait_for(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())), 60)


def test_a_dead_nodes_shards_are_dealt_again_before_ray_fails_its_tasks(cluster, tmp_path):
    """A frozen worker neither ends nor closes its connections, as one behind a cut link does not.
    Its node is the only one with a GPU until it has died."""
    nodes, compute = [cluster.add(num_gpus=1, num_cpus=0)], Compute(device="cuda")

    def cut():
        frozen = psutil.Process(int(wait_for(lambda: works.frozen_pid(tmp_path))))
        try:
            frozen.parent().kill()  # the node's raylet
            nodes.append(cluster.add(num_gpus=1, num_cpus=0))
            wait_for(lambda: works.attempts(tmp_path, "frozen") == 2, 120)
            return frozen.status()
        finally:
            frozen.kill()

    workload = Workload("Squaring", "items", works.freeze_past_its_node, (tmp_path,))
    try:
        with ThreadPoolExecutor(1) as pool:
            cutting = pool.submit(cut)
            outcome = run_shards(workload, ["frozen", 3], place(compute))
    finally:
        for node in nodes:
            cluster.kill(node)
        wait_for(lambda: not Placement(Compute(), "cuda", 1).capacity())
    assert cutting.result() == psutil.STATUS_STOPPED
    assert (outcome.results, list(compute.lost)) == ([(3, 9)], [nodes[0].node_id])


def test_a_worker_that_freezes_after_its_last_shard_is_ended_too(tmp_path, monkeypatch):
    monkeypatch.setattr("tasks.cluster.dispatcher._STOPPING_SECONDS", 1)
    sizing = Sizing(reads_ahead=True)
    workload = Workload("Leaving", "items", works.freeze_on_leaving, (tmp_path,), sizing=sizing)
    assert run_shards(workload, [3], place(Compute())).results == [(3, 3)]
    wait_for(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())), 60)


@pytest.mark.parametrize("fails", [False, True])
def test_a_spare_worker_leaves_even_if_ray_drops_its_cancel(tmp_path, monkeypatch, fails):
    """Ray does when the task is just starting. The worker would keep its place for ever."""
    cancel, cancelled = ray.cancel, []
    monkeypatch.setattr(ray, "cancel", lambda task, force: cancelled.append(task))
    try:
        with pytest.raises(OSError, match="No space") if fails else contextlib.nullcontext():
            squares(tmp_path, ["full" if fails else 0, *range(1, 12)])
        assert cancelled
        assert not ray.wait(cancelled, num_returns=len(cancelled), timeout=60)[1]
    finally:
        for task in ray.wait(cancelled, num_returns=len(cancelled), timeout=0)[1]:
            cancel(task, force=True)


def test_a_shard_that_rays_memory_monitor_kills_is_halved(cluster, tmp_path, monkeypatch):
    """The one node with a GPU is always over its threshold, and looks every three seconds."""
    monkeypatch.setattr("tasks.cluster.policy.STRIKES", 1)
    with monkeypatch.context() as environment:
        environment.setenv("RAY_memory_usage_threshold", "0.001")
        environment.setenv("RAY_memory_monitor_refresh_ms", "3000")
        node = cluster.add(num_gpus=1, num_cpus=0)
    held, crash = [], Policy.crash
    monkeypatch.setattr(Policy, "crash", lambda p, w: held.extend(p.holds(w)) or crash(p, w))
    try:
        with pytest.raises(OrbitError, match="dying or timing out at stuck"):
            squares(tmp_path, ["stuck", 1, 2, 3], may_reject=False, device="cuda")
        assert [(shard.start, shard.stop) for shard in held] == [(0, 2), (0, 1)]
    finally:
        cluster.kill(node)
        wait_for(lambda: not Placement(Compute(), "cuda", 1).capacity())


def test_a_full_disk_ends_the_run_at_once(tmp_path):
    with pytest.raises(OSError) as caught:
        squares(tmp_path, ["full"])
    assert (caught.value.errno, works.attempts(tmp_path, "full")) == (errno.ENOSPC, 1)


def test_workers_that_start_slowly_are_not_taken_for_other_work(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tasks.cluster.dispatcher._STARTING_SECONDS", 0)
    wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"])
    squares(tmp_path, [1])
    assert "a CPU; its workers are still starting." in caplog.text


def test_a_store_that_workers_cannot_see_is_named(tmp_path):
    workload = Workload("Squaring", "items", works.square, (tmp_path,))
    with pytest.raises(OrbitError, match=f"{tmp_path} cannot be read from node"):
        run_shards(workload, [1], place(Compute()), Location.of(tmp_path / "_work/job/note"))


def test_a_gpu_that_does_not_exist_is_refused_or_awaited_for_a_stated_time(tmp_path):
    with pytest.raises(InputError, match="Ray has no GPU that works"):
        place(Compute(device="cuda"))
    with pytest.raises(OrbitError, match="No node with a GPU joined Ray in 1 s"):
        squares(tmp_path, [1], device="cuda", node_wait=1.0)


def test_gpu_nodes_that_join_get_one_worker_to_each_gpu(cluster, tmp_path):
    nodes = []

    def join():
        nodes.append(cluster.add(num_gpus=2, num_cpus=0))
        wait_for(lambda: works.attempts(tmp_path, "worker") == 2)
        nodes.append(cluster.add(num_gpus=1, num_cpus=0))

    placement = place(Compute(device="cuda", node_wait=90.0))
    joining = threading.Thread(target=join)
    joining.start()
    try:
        workload = Workload("Meeting", "items", works.meet, (tmp_path, 3))
        uses = [result for _, result in run_shards(workload, range(12), placement).results]
        joining.join()
        gpus = [(nodes[0].node_id, "0"), (nodes[0].node_id, "1"), (nodes[1].node_id, "0")]
        assert sorted((use.node, use.gpu) for use in uses if use.waited) == sorted(gpus)
        # Ray may offer a worker another GPU later on. It is then replaced, and never moves.
        workers = {use.pid for use in uses}
        assert len({(use.pid, use.gpu) for use in uses}) == len(workers) < len(uses)
        assert place(Compute()).device == "cuda"
    finally:
        joining.join()
        for node in nodes:
            cluster.kill(node)
        wait_for(lambda: not placement.capacity())


def test_workers_that_are_offered_the_wrong_gpu_blame_no_item(cluster, tmp_path):
    node = cluster.add(num_gpus=8, num_cpus=8)
    try:
        placement = place(Compute(device="cuda"))
        workload = Workload("Binding", "items", works.bind_to_another_gpu, (tmp_path, 8))
        bound = run_shards(workload, range(8), placement).workers
        outcome = squares(tmp_path, [3], device="cuda")
        assert (outcome.results, outcome.killers) == ([(3, 9)], [])
        assert (len(bound), bound & outcome.workers) == (8, set())
    finally:
        cluster.kill(node)
        wait_for(lambda: not Placement(Compute(), "cuda", 1).capacity())
