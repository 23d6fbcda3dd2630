import os
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter
from prefect.states import Cancelling
from safetensors.torch import load_file, save_file
from sklearn.datasets import make_s_curve

import orbitlib
from orbitlib.files.locations import Location
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.manifold import archive
from orbitlib.store.locks import JobLock
from orbitlib.store.parts import read_part
from tasks.lyapunov.inputs import ImageInputs
from tests.faulty_s3 import FaultyS3
from tests.pictures import picture, samples, write_folders, write_tar
from tests.servers import is_running, wait_for

COUNT = 100


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("images"), samples(COUNT))


@pytest.fixture(scope="module")
def undisturbed(images, weights):
    model = orbitlib.load_model("resnet18", weights)
    model.preprocessing = Preprocessing.of(model).overridden(16, None, None)
    files = sorted(images.glob("*/*"))
    batch = orbitlib.prepare_images([orbitlib.read_image(file) for file in files], model)
    growths = orbitlib.lyapunov_exponents(model, batch).log_growth.tolist()
    paths = [str(file.relative_to(images)) for file in files]
    return [pytest.approx(row, abs=5e-3) for row in zip(paths, growths, strict=True)]


def rows(orbit, out):
    return orbit.query(out, "SELECT path, log_growth FROM lyapunov ORDER BY path")


def shards(out):
    return list(out.glob("_work/*/*/shard-*.parquet"))


@pytest.mark.parametrize("victim", ["worker", "node"])
def test_a_kill_costs_only_the_shards_in_flight(
    orbit, cluster, small, images, undisturbed, tmp_path, victim
):
    out, over = tmp_path / "out", threading.Event()
    writes = {}

    def note_writes():
        for shard in shards(out):
            with shard.open("rb") as file:
                written = (shard.name, os.fstat(file.fileno()).st_mtime_ns)
            if written not in writes:
                writes[written] = read_part(Location.of(shard))["path"].to_pylist()

    def disturb():
        worker, *_ = wait_for(
            lambda: len(shards(out)) >= 3 and cluster.busy("compute_images", cluster.second)
        )
        note_writes()
        finished = sum(map(len, writes.values()))
        if victim == "worker":
            worker.kill()
        else:
            cluster.kill(cluster.second)
            cluster.second = cluster.add()
        while not over.wait(0.01) and not (out / "runs").exists():
            note_writes()
        return finished

    with ThreadPoolExecutor(1) as pool:
        disturbance = pool.submit(disturb)
        try:
            ending = orbit("lyapunov", images, *small, "--out", out, "--batch-size", 1)
        finally:
            over.set()
    assert 0 < disturbance.result() < COUNT
    assert rows(orbit, out) == undisturbed
    assert orbit.last_run(out) == (COUNT, COUNT, 0, 0)
    assert orbit.last_run(out, "nodes")[0] >= 2
    assert ("The run lost 1 node" in ending.out) == (victim == "node")
    # Only a shard that was written, but not yet reported, can have been written twice.
    written = list(writes.values())
    assert len({path for paths in written for path in paths}) == COUNT
    assert sum(map(len, written)) - COUNT <= max(map(len, written))


def test_nodes_that_lack_a_mount_are_dropped(orbit, cluster, small, tmp_path, monkeypatch):
    """This path leads to the data only for the driver, and for a node that is started here."""
    mount, images = Path("/proc/self/cwd"), write_folders(tmp_path / "in", samples(40))
    monkeypatch.chdir(tmp_path)
    node = cluster.add()
    try:
        for source, out in ((mount / "in", tmp_path / "a"), (images, mount / "b")):
            ending = orbit("lyapunov", source, *small, "--out", out, "--batch-size", 1)
            assert orbit.last_run(out, "computed, rejected, nodes") == (40, 0, 1)
            assert orbit.query(out, "SELECT count(DISTINCT path) FROM lyapunov") == [(40,)]
            verdict = " ".join(ending.out.split())
            assert "The run lost 2 nodes" in verdict
            assert f"{socket.gethostname()} cannot read {mount}/" in verdict
    finally:
        cluster.kill(node)


def test_a_rerun_resumes_after_the_driver_was_killed(
    orbit, spawn, cluster, prefect_api, small, images, undisturbed, tmp_path
):
    command = ["lyapunov", images, *small, "--out", (out := tmp_path / "out"), "--batch-size", 1]
    driver = spawn(*command, "--ray-address", cluster.address, PREFECT_API_URL=prefect_api)
    wait_for(lambda: len(shards(out)) >= 3)
    driver.kill()
    wait_for(lambda: not cluster.busy("compute_images"))
    finished = sum(len(read_part(Location.of(shard))) for shard in shards(out))
    assert "interrupted" in orbit("runs", out).out

    orbit(*command)
    assert 0 < finished < COUNT
    assert orbit.last_run(out) == (COUNT, COUNT - finished, finished, 0)
    assert rows(orbit, out) == undisturbed
    assert "interrupted" not in orbit("runs", out).out


def test_a_fit_resumes_from_its_checkpoint(orbit, spawn, cluster, prefect_api, tmp_path):
    np.save(tmp_path / "cloud.npy", make_s_curve(1500, random_state=0)[0])
    out = tmp_path / "out"
    command = ["fit", tmp_path / "cloud.npy", "--out", out, "--dim", 2, "--starts", 1]
    command += ["--max-steps", 300]
    driver = spawn(*command, "--ray-address", cluster.address, PREFECT_API_URL=prefect_api)
    (checkpoint,) = wait_for(lambda: list(out.rglob("*.state")))
    # The first round finds no closed orbit here, and so puts nothing on the learning curve.
    wait_for(lambda: archive.unpack("orbit checkpoint", checkpoint.read_bytes())[1])
    driver.kill()
    wait_for(lambda: not cluster.busy("fit_starts"))
    # Only a fit that takes this over can have these counts of steps on its learning curve.
    header, arrays = archive.unpack("orbit checkpoint", checkpoint.read_bytes())
    header["steps"] = dict.fromkeys(header["steps"], 299)
    checkpoint.write_bytes(archive.pack("orbit checkpoint", header, arrays))
    ending = orbit(*command)
    assert orbit.query(out, "SELECT history[1].step FROM fits") == [(299,)]
    assert "Reading" not in ending.err
    assert orbit.query(out, "SELECT count(*), count(DISTINCT row) FROM points") == [(1500, 1500)]


def test_an_image_that_hangs_its_worker_is_rejected(orbit, small, tmp_path, monkeypatch):
    monkeypatch.setattr("tasks.cluster.policy.STRIKES", 1)  # each costs a new worker's start
    images, out = write_folders(tmp_path / "in", samples(3)), tmp_path / "out"
    orbit("lyapunov", images, *small, "--out", out)
    (images / "bee" / "001.png").write_bytes(b"changed")
    inspect = ImageInputs.__init__

    def inspect_and_replace(inputs, job, earlier):
        inspect(inputs, job, earlier)
        (images / "bee" / "001.png").unlink()
        os.mkfifo(images / "bee" / "001.png")  # opening a pipe that nobody writes to never returns

    monkeypatch.setattr(ImageInputs, "__init__", inspect_and_replace)
    orbit("lyapunov", images, *small, "--out", out, "--shard-timeout", 1)
    ((source, reason),) = orbit.query(out, "SELECT source, reason FROM rejects")
    assert (source, reason[:7]) == ("bee/001.png", "crashed")
    assert orbit.last_run(out) == (2, 0, 2, 1)


def test_sigterm_ends_a_private_ray_and_leaves_no_process(
    spawn, small, images, tmp_path, monkeypatch
):
    out = tmp_path / "out"
    flags = ["--out", out, "--image-size", 96, "--batch-size", 1]
    monkeypatch.delenv("RAY_AUTH_MODE")
    driver = spawn("lyapunov", images, *small, *flags, PREFECT_HOME=str(tmp_path / "prefect"))
    wait_for(lambda: shards(out) or driver.poll() is not None)
    family = driver.children(recursive=True)
    listening = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in [driver, *family]
        for connection in _connections(process)
        if connection.status == psutil.CONN_LISTEN
    }
    (home,) = {Path(p.environ()["HOME"]) for p in family if p.name() == "gcs_server"}
    assert {p.environ()["RAY_AUTH_MODE"] for p in family if p.name() == "raylet"} == {"token"}
    driver.terminate()
    assert driver.wait(120) == 128 + signal.SIGTERM, driver.log.read_text()
    assert not home.exists()
    assert listening == {"127.0.0.1"}
    assert len(family) > 3
    wait_for(lambda: not any(map(is_running, family)), 5)
    assert "Traceback" not in driver.log.read_text()
    assert shards(out)
    assert not (out / "runs").exists()


def _connections(process):
    try:
        return process.net_connections()
    except psutil.NoSuchProcess:
        return []


def test_ctrl_c_stops_the_ray_work(orbit, cluster, small, images, tmp_path):
    def interrupt():
        wait_for(lambda: cluster.busy("compute_images"))
        os.kill(os.getpid(), signal.SIGINT)

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts deaf to it
    flags = ["--out", tmp_path / "out", "--image-size", 224]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt)
        orbit("lyapunov", images, *small, *flags, status=128 + signal.SIGINT)
    wait_for(lambda: not cluster.busy("compute_images"), 30)
    assert "interrupted" in orbit("runs", tmp_path / "out").out


def test_a_prefect_cancel_stops_the_ray_work(
    orbit, spawn, cluster, prefect_api, small, images, tmp_path
):
    flags = ["--out", tmp_path / "out", "--job", "cancelled", "--image-size", 224]
    servers = {"PREFECT_API_URL": prefect_api, "RAY_ADDRESS": cluster.address}
    driver = spawn("lyapunov", images, *small, *flags, **servers)
    wait_for(lambda: cluster.busy("compute_images"))
    with get_client(sync_client=True) as client:
        named = FlowRunFilter(name={"any_": ["cancelled"]})
        (run,) = client.read_flow_runs(flow_run_filter=named)
        client.set_flow_run_state(run.id, Cancelling())
        assert driver.wait(120) == 128 + signal.SIGTERM, driver.log.read_text()
        assert client.read_flow_run(run.id).state.is_cancelled()
    wait_for(lambda: not cluster.busy("compute_images"), 30)
    assert not (tmp_path / "out" / "runs").exists()


@pytest.fixture
def few(orbit, small, tmp_path):
    """Six images, a store, and a function that runs a night and gives its counts."""
    images, out = write_folders(tmp_path / "in", samples(6)), tmp_path / "out"

    def night(*flags):
        orbit("lyapunov", images, *small, "--out", out, "--job", "night", *flags)
        return orbit.last_run(out)

    return images, out, night


@pytest.mark.parametrize(
    ("table", "kept", "flags"),
    [
        ("lyapunov", 0, []),
        ("lyapunov", 99, []),
        ("lyapunov", 99, ["--recompute"]),
        ("runs", 99, []),
    ],
)
def test_the_next_run_recomputes_a_deleted_or_truncated_part(orbit, few, table, kept, flags):
    _, out, night = few
    night()
    before = rows(orbit, out)
    (part,) = out.glob(f"{table}/*/*/*.parquet")
    os.truncate(part, kept) if kept else part.unlink()
    assert night(*flags) == (6, 6, 0, 0)
    assert rows(orbit, out) == [pytest.approx(row, abs=5e-3) for row in before]
    assert orbit.query(out, "SELECT count(path) FROM lyapunov_history") == [(6,)]
    orbit("verify", out)


def test_a_run_links_its_unchanged_parts_and_outlives_the_first(orbit, few, weights, tmp_path):
    (_, out, night), tensors = few, load_file(weights)
    for step, counts in enumerate([(6, 6, 0, 0), (12, 6, 6, 0)], 1):
        scaled = tensors | {"conv1.weight": step * tensors["conv1.weight"]}
        save_file(scaled, tmp_path / f"{step}.safetensors")
        assert night("--weights", tmp_path / "*.safetensors") == counts
    before, (first, *later) = rows(orbit, out), sorted(out.glob("lyapunov/*/*/*.parquet"))
    assert any(map(first.samefile, later))
    for folder in list(out.glob(f"*/*/{first.parent.name}")):
        shutil.rmtree(folder)
    assert sorted(rows(orbit, out)) == sorted(before)
    orbit("verify", out)


def test_a_run_that_waited_at_the_lock_lists_its_images_afterwards(few, caplog):
    images, out, night = few

    def rival():
        with JobLock(Location.of(out / "_work/night/lock"), "rival"):
            holding.set()
            wait_for(lambda: "Waiting for run rival" in caplog.text)
            (images / "ant" / "late.png").write_bytes(picture(99))

    with ThreadPoolExecutor(1) as pool:
        holding = threading.Event()
        pool.submit(rival)
        assert holding.wait(60)
        assert night() == (7, 7, 0, 0)


@pytest.mark.parametrize("denied", ["ant/000.png", "shard-0.tar"])
def test_one_objects_403_is_a_reject_until_it_can_be_read(orbit, small, tmp_path, denied):
    images, out, closed = tmp_path / "in", tmp_path / "out", []
    if denied.endswith(".png"):
        write_folders(images, samples(3))
    for number, pair in enumerate(samples(3) if denied.endswith(".tar") else ()):
        write_tar(images / f"shard-{number}.tar", [pair])
    with FaultyS3().door(lambda r: "403" if r.path.endswith(tuple(closed)) else None) as uri:
        for file in images.rglob("*.*"):
            Location.of(uri(f"in/{file.relative_to(images)}")).write(file.read_bytes())
        command = ["lyapunov", uri("in"), *small, "--out", out]
        closed.append(denied)
        orbit(*command)
        reason = "unreadable: Permission denied"
        assert orbit.query(out, "SELECT source, reason FROM rejects") == [(denied, reason)]
        assert "1 of 3 inputs" in orbit(*command, "--max-rejected", 0.1, status=1).err
        closed.clear()
        orbit(*command)
    assert orbit.last_run(out) == (3, 1, 2, 0)
