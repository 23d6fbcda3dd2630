import json
import os
import re
import shutil

import pandas as pd
import pytest
import timm
import torch
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import ArtifactFilter
from safetensors.torch import load_file, save_file

import orbitlib
from benchmarks.bucket import served
from orbitlib.files.locations import Location
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from tasks.cluster.context import Usage
from tasks.lyapunov.stages import starvation
from tests.flows.test_cli import in_new_process
from tests.networks import randomised
from tests.pictures import picture, samples, write_folders, write_parquet, write_tar

LABELS = ["007", "7", "a b", 'say "hi"', "it's", "=1+1", "café", "NULL", "<b>x|y"]


def test_rows_are_the_kernels_and_labels_come_back_unchanged(orbit, small, weights, tmp_path):
    images, out = write_folders(tmp_path / "in", samples(18, LABELS)), tmp_path / "out"
    (images / "7" / "cut.png").write_bytes(picture(99)[:200])
    (images / "notes.txt").write_text("no image")
    (images / ".DS_Store").write_text("hidden")
    flags = ["--out", out, "--job", "labels", "--top-k", 2, "--features"]
    ending = orbit("lyapunov", images, *small, *flags)
    assert "18 rows (18 computed, 0 reused), 2 rejected" in ending.out

    rows = pd.read_parquet(out / "lyapunov")
    model = orbitlib.load_model("resnet18", weights)
    model.preprocessing = Preprocessing.of(model).overridden(16, None, None)
    batch = orbitlib.prepare_images([orbitlib.read_image(images / p) for p in rows.path], model)
    truth = orbitlib.lyapunov_exponents(model, batch, top_k=2, features=True)
    assert list(rows.log_growth) == pytest.approx(truth.log_growth.tolist(), abs=5e-3)
    assert rows.layer_noise_growth[3] == pytest.approx(truth.layer_noise_growth[3], abs=5e-3)
    blocks = [f"layer{group}.{block}" for group in (1, 2, 3, 4) for block in (0, 1)]
    assert orbit.last_run(out, "blocks") == (blocks,)
    assert rows.features[3] == pytest.approx(truth.features[3].numpy(), abs=1e-4)
    assert list(rows.label) == [path.partition("/")[0] for path in rows.path]
    assert set(rows.weights_sha256) == {model.weights_sha256}
    means = dict(orbit.query(out, "SELECT label, mean FROM lyapunov_classes"))
    assert means == pytest.approx(rows.groupby("label").exponent.mean().to_dict())
    assert sorted(means) == sorted(LABELS)
    assert orbit.query(out, "SELECT source FROM rejects") == [("7/cut.png",), ("notes.txt",)]
    assert json.loads(orbit.last_run(out, "settings")[0])["image_size"] == 16

    sheet = orbit("query", out, "SELECT label FROM lyapunov_classes", "--format", "csv").out
    assert "'=1+1" in sheet.splitlines()
    with get_client(sync_client=True) as client:
        wanted = ArtifactFilter(key={"any_": ["labels-classes"]})
        (artifact,) = client.read_artifacts(artifact_filter=wanted)
    assert "| café | 2 |" in artifact.data
    assert "<b>" not in artifact.data


def test_only_what_changed_is_computed(orbit, small, tmp_path):
    images, out = write_folders(tmp_path / "in", samples(10)), tmp_path / "out"

    def night(*flags):
        orbit("lyapunov", images, *small, "--out", out, *flags)
        return orbit.last_run(out, "rows, computed")

    assert night() == (10, 10)
    for number in range(3):
        (images / "ant" / f"new{number}.png").write_bytes(picture(100 + number))
    (images / "ant" / "000.png").write_bytes(picture(200))
    (images / "bee" / "001.png").unlink()
    plan = orbit("lyapunov", images, *small, "--out", out, "--dry-run").out
    assert "compute up to 4, and reuse 8" in plan
    assert night() == (12, 4)

    before = orbit.query(out, "SELECT sha256, log_growth FROM lyapunov ORDER BY 1")
    (images / "bee").rename(images / "wasp")
    (images / "ant" / "002.png").touch()
    plan = orbit("lyapunov", images, *small, "--out", out, "--dry-run").out
    assert "compute up to 5, and reuse 7" in plan
    assert night() == (12, 0)
    assert orbit.query(out, "SELECT sha256, log_growth FROM lyapunov ORDER BY 1") == before
    assert orbit.query(out, "SELECT label, count FROM lyapunov_classes") == [
        ("ant", 8),
        ("wasp", 4),
    ]

    assert night("--recompute") == (12, 12)
    assert night("--at", "logits", "--keep", 2, "--accept-loss") == (12, 12)
    first, second = (run for (run,) in orbit.query(out, "SELECT run_id FROM runs ORDER BY 1"))
    compared = orbit("compare", out, first, second).out
    assert "12 images were paired" in compared
    assert "Setting at: hidden → logits" in compared


def test_an_unchanged_night_needs_no_torch_unless_the_weights_were_replaced(
    orbit, weights, tmp_path
):
    images, out = write_folders(tmp_path / "in", samples(4)), tmp_path / "out"
    own = shutil.copy2(weights, tmp_path)
    command = ["lyapunov", images, "--model", "resnet18", "--weights", own, "--image-size", 16]
    command += ["--out", out]
    orbit(*command)
    before = orbit.query(out, sql := "FROM lyapunov_history ORDER BY path")
    assert in_new_process(*command, "--keep", 5).stderr.endswith(b"\n0\n['prefect']\n")
    # Files that were only touched are read once, and the night after is as quick as before.
    for file in (own, images / "ant/000.png"):
        os.utime(file, (0, 0))
    assert "4 rows (unchanged)" in orbit(*command).out
    assert in_new_process(*command).stderr.endswith(b"\n0\n['prefect']\n")
    assert orbit.query(out, sql) == before

    tensors = load_file(weights)
    save_file(tensors | {"conv1.weight": 2 * tensors["conv1.weight"]}, own)
    shutil.copystat(weights, own)
    orbit(*command)
    assert orbit.last_run(out) == (4, 4, 0, 0)


EXPANDING = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    body = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    body[0].weight.data *= 4
    return nn.Sequential(*body, nn.Linear(8, 3))
"""


def test_optional_columns_are_added_to_stored_numbers(orbit, tmp_path):
    images, out = write_folders(tmp_path / "in", samples(9)), tmp_path / "out"
    (tmp_path / "net.py").write_text(EXPANDING)
    model = ["--model", f"{tmp_path}/net.py:build", "--image-size", 12, "--mean", 0.5, "--std", 1]
    command = ["lyapunov", images, *model, "--out", out]
    columns = "log_growth, features[3], boundary_distance, entropy, stable_rank, density[-1].count"
    sql = f"SELECT {columns} FROM lyapunov WHERE job = '{{}}'"
    orbit(*command, "--job", "once", "--features", "--boundary", "--entropy")
    truth = orbit.query(out, sql.format("once") + " ORDER BY path")
    for flags in ([], ["--features"], ["--features", "--boundary", "--entropy"]):
        orbit(*command, "--job", "steps", *flags)
    assert orbit.last_run(out) == (9, 0, 9, 0)
    found = orbit.query(out, sql.format("steps") + " ORDER BY path")
    assert found == [pytest.approx(row, abs=1e-3) for row in truth]
    assert None not in found[0] and found[0][3] > 0
    means = "SELECT avg({}) FROM {} WHERE job = 'steps' GROUP BY label ORDER BY label"
    by_class = orbit.query(out, means.format("mean_entropy", "lyapunov_classes"))
    assert by_class == list(
        map(pytest.approx, orbit.query(out, means.format("entropy", "lyapunov")))
    )
    orbit(*command, "--job", "steps")
    assert orbit.query(out, sql.format("steps"))[0][1:] == (None,) * 5


def test_a_missing_source_of_a_job_that_has_run_is_recorded(orbit, small, tmp_path):
    images, out = write_folders(tmp_path / "in", samples(2)), tmp_path / "out"
    orbit("lyapunov", images, *small, "--out", out)
    shutil.rmtree(images)
    orbit.refuses("lyapunov", images, *small, "--out", out)
    assert f"failed: {images}: no such file" in orbit("runs", out).out


def test_a_damaged_or_half_mounted_set_is_not_published(orbit, small, tmp_path):
    images, out = write_folders(tmp_path / "in", samples(6)), tmp_path / "out"
    command = ["lyapunov", images, *small, "--out", out]
    orbit(*command)
    files = sorted(images.glob("*/*"))
    for file in files[:4]:
        file.write_bytes(b"rot")
    assert "4 of 6 inputs were rejected" in orbit(*command, status=1).err
    for file in files[:4]:
        file.unlink()
    assert "4 of the 6 images of the last run have vanished" in orbit(*command, status=1).err
    assert orbit.query(out, "SELECT count(*) FROM lyapunov") == [(6,)]
    assert orbit("runs", out).out.count(" failed ") == 2
    orbit(*command, "--max-vanished", 1)
    assert orbit.last_run(out) == (2, 0, 2, 0)


def test_folders_tar_and_parquet_give_equal_rows_locally_and_on_s3(orbit, small, tmp_path, bucket):
    pairs = samples(8)
    write_folders(tmp_path / "folders", pairs)
    for number, half in enumerate((pairs[:5], pairs[5:])):
        write_tar(tmp_path / "tar" / f"shard-{number}.tar", half)
        write_parquet(tmp_path / "parquet" / f"train-{number}.parquet", half)
    for file in filter(os.path.isfile, tmp_path.rglob("*")):
        Location.of(f"{bucket}/{file.relative_to(tmp_path)}").write(file.read_bytes())
    orbit("lyapunov", tmp_path / "folders", *small, "--out", tmp_path / "out")
    sql = "SELECT sha256, label, log_growth FROM lyapunov WHERE {} ORDER BY 1"
    truth = [pytest.approx(r, abs=5e-3) for r in orbit.query(tmp_path / "out", sql.format("true"))]
    assert len(truth) == 8

    out, logs = f"{bucket}/out", ""
    for form in ("folders", "tar", "parquet"):
        logs += orbit("lyapunov", f"{bucket}/{form}", *small, "--out", out, "--job", form).err
        assert orbit.query(out, sql.format(f"job = '{form}'")) == truth
    orbit("lyapunov", f"{bucket}/tar", *small, "--out", out, "--job", "tar")
    assert orbit.query(out, "SELECT count(*) FROM runs") == [(3,)]
    assert "growth did not clearly change" in orbit("compare", out, "folders", "parquet").out
    orbit("report", out)
    page = Location.of(f"{out}/report.html").read().decode()
    assert "data:image/" in page
    stored = str(orbit.query(out, "SELECT * FROM runs"))
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in logs + stored + page


def test_a_remote_storage_with_true_folders_holds_the_inputs_and_the_store(orbit, small, tmp_path):
    """As HDFS has them, whose client needs Hadoop."""
    images, out = (f"fsspec+file://{tmp_path}/{name}" for name in ("in", "out"))
    write_folders(tmp_path / "in", samples(4))
    for counts in [(4, 4, 0, 0), (3, 0, 3, 0)]:
        orbit("lyapunov", images, *small, "--out", out)
        assert orbit.last_run(out) == counts
        (tmp_path / "in/ant/000.png").unlink(missing_ok=True)
    orbit("verify", tmp_path / "out")


def test_a_trial_does_not_replace_the_nightly_result(orbit, small, tmp_path):
    images, out = write_folders(tmp_path / "in", samples(9, "abc")), tmp_path / "out"
    orbit("lyapunov", images, *small, "--out", out)
    orbit("lyapunov", images, *small, "--out", out, "--limit", 3)
    counts = "SELECT list(count ORDER BY label) AS n FROM lyapunov_classes GROUP BY job ORDER BY n"
    assert orbit.query(out, counts) == [([1, 1, 1],), ([3, 3, 3],)]


def test_explain_draws_a_figure(bare_orbit, small, tmp_path):
    (tmp_path / "one.png").write_bytes(picture(0))
    bare_orbit("explain", tmp_path / "one.png", *small, "--output", tmp_path / "figure.png")
    assert orbitlib.read_image(tmp_path / "figure.png").std() > 0.05


@pytest.mark.skipif("TRITON_INTERPRET" not in os.environ, reason="the cluster has no GPU")
def test_triton_gives_torchs_rows_from_a_tar_on_s3_and_shares_them(orbit, tmp_path, bucket):
    Location.of(f"{bucket}/a.tar").write(write_tar(tmp_path / "a.tar", samples(2)).read_bytes())
    torch.manual_seed(0)
    weights, out = tmp_path / "weights.safetensors", tmp_path / "out"
    save_file(randomised(timm.create_model("resnet18")).state_dict(), weights)
    flags = ["--model", "timm/resnet18", "--weights", weights, "--image-size", 8, "--out", out]
    command = ["lyapunov", f"{bucket}/a.tar", *flags, "--max-iterations", 2]
    sql = "SELECT label, log_growth, perturbation_exponent FROM lyapunov ORDER BY path"
    orbit(*command, "--backend", "triton")
    assert orbit.last_run(out, "backend, device, computed") == ("triton", "cpu", 2)
    rows = orbit.query(out, sql)
    assert "Nothing has changed" in orbit(*command, "--backend", "torch").out
    ending = orbit(*command, "--backend", "triton", "--tolerance", 1e-4)
    assert ending.err.count("triton cannot serve this model") == 1
    assert orbit.last_run(out, "backend, computed") == ("torch", 2)
    assert orbit.query(out, sql) == [pytest.approx(row, abs=5e-3) for row in rows]


def test_a_run_downloads_an_archive_about_twice_at_most(orbit, small, tmp_path):
    pairs = [(label, content + bytes(20_000)) for label, content in samples(60)]
    file = write_tar(tmp_path / "in" / "a.tar", pairs)
    with served(file.parent) as counted:
        orbit("lyapunov", counted.uri("a.tar"), *small, "--out", tmp_path / "out")
        requests, sent = counted.traffic()
    assert orbit.last_run(tmp_path / "out") == (60, 60, 0, 0)
    assert requests < 40
    assert sent < 2.2 * file.stat().st_size


@pytest.mark.parametrize(
    ("waiting", "words"),
    [((0.1, 0.1), None), ((3, 1), "29% of the time.*--readers"), ((0, 10), "50%.*--decoders")],
)
def test_a_starved_gpu_is_reported_with_the_setting_to_raise(waiting, words):
    usage = Usage(computing=10, waiting=dict(zip(("readers", "decoders"), waiting, strict=True)))
    advice = starvation([usage, usage])
    assert re.search(words, advice) if words else advice is None
