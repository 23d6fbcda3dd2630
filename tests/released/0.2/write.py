"""Writes `night.tar.xz` and `recorded.json`. They are never rewritten; this is their provenance.

Run it as a script, with a checkout of release 0.2.0 as PYTHONPATH.
"""

import contextlib
import importlib
import inspect
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import timm
import torch
from safetensors.torch import save_file

import orbitlib
from flows.cli import main
from flows.cli.arguments import build_parser
from orbitlib.store.query import connect
from tests.pictures import samples, write_folders, write_parquet, write_tar

HERE = Path(__file__).resolve().parent
FOLDER = Path("/tmp/orbitlib-release-0.2")
MODIFIED = 1_700_000_000
NETWORK = """from torch import nn


def build(channels=3, slope=0.1):
    return nn.Sequential(
        nn.Conv2d(channels, 4, 3),
        nn.LeakyReLU(slope),
        nn.Conv2d(4, 4, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 2),
    )
"""
COMMANDS = """
lyapunov photos --model net.py:build --weights ckpt/epoch_1.safetensors --at logits
lyapunov photos --model net.py:build --weights ckpt/epoch_1.safetensors --at 2 --top-k 2 --seed 1
lyapunov photos --model net.py:build --weights ckpt/epoch_*.safetensors --at logits --limit 6
lyapunov photos --model net.py:build --model-args channels=1 --weights grey.safetensors --at logits
lyapunov shard.tar --model net:build --weights both.pt --weights-key state_dict_ema --at logits
lyapunov shard.parquet --model timm/test_resnet --weights test_resnet.safetensors
fit arc.npy --dim 1
fit arc.npy --dim 1 --points errors --seed 1 --standardize
fit arc.npy ground.npy --dim auto --fields affine --max-steps 9
fit arc.csv --columns x,y,z --dim 1 --label side --per-class --where z<2
fit arc.npy --manifold line.safetensors
fit --features-from tuned --dim 2
fit ground.npy --charts 4
fit ground.npy --tolerance 0.1 --points none
ensemble
ensemble --activation relu --depth 10
ensemble --widths 2,4 --variances 0.5,4
"""
SHARED = "fit transform inverse_transform reconstruction_error signed_error project sample mesh"
SHARED += " mesh_pieces save load"
METHODS = {
    "OrbitAtlas": f"{SHARED} predict decoder",
    "OrbitManifold": f"{SHARED} score score_samples fit_stream tangents tangent_spaces"
    " is_immersion steering_path orbit_dimension risk_bound",
}
DOCUMENTED = {
    "orbitlib": "load_model lyapunov_exponents prepare_images read_cloud read_image "
    + " ".join(f"{kind}.{name}" for kind in METHODS for name in METHODS[kind].split())
    + " OrbitAtlas OrbitManifold",
    "orbitlib.store.query": "connect",
    "orbitlib.readers.clouds": "plan_cloud read_piece",
    "orbitlib.lyapunov.spectra": "lyapunov_spectrum matrix_spectrum",
    "orbitlib.lyapunov.entropy": "separated_orbits ensemble_entropy spectrum_entropy",
    "orbitlib.lyapunov.constructions": "chaotic_tanh_network sensitive_relu_network",
    "orbitlib.lyapunov.angles": "angle_dynamics",
    "orbitlib.lyapunov.ensemble": "ensemble_cell",
    "orbitlib.lyapunov.mean_field": "mean_field_exponent critical_variance",
    "orbitlib.lyapunov.complexity": "epsilon_complexity affine_margin",
    "orbitlib.lyapunov.bounds": "depth_lower_bound vc_upper_bound vc_lower_bound",
    "orbitlib.manifold": "load_manifold orbit_dimension lie_bracket Covering ModelClass.stable"
    " ModelClass.affine ModelClass.recurrent excess_risk_bound rademacher_bound held_out_bound",
}


def write_models():
    Path("net.py").write_text(NETWORK)
    exec(NETWORK, scope := {})
    torch.manual_seed(0)
    first, second, grey = (scope["build"](channels).state_dict() for channels in (3, 3, 1))
    Path("ckpt").mkdir()
    save_file(first, "ckpt/epoch_1.safetensors")
    save_file(second, "ckpt/epoch_2.safetensors")
    save_file(grey, "grey.safetensors")
    torch.save({"state_dict": first, "state_dict_ema": second}, "both.pt")
    pattern = 0.1 * torch.randn(101)  # weights that repeat take no room in the archive
    for name in ("test_resnet", "test_convnext"):
        state = timm.create_model(name).state_dict()
        for tensor in state.values():
            if tensor.ndim > 1:
                tensor.copy_(pattern[torch.arange(tensor.numel()) % 101].view_as(tensor))
        save_file(state, f"{name}.safetensors")


def write_data():
    (write_folders(Path("photos"), samples(16)) / "notes.txt").write_text("no image")
    write_tar(Path("shard.tar"), samples(4))
    write_parquet(Path("shard.parquet"), samples(4))
    Path("classes.txt").write_text("ant\nbee\n")
    random = np.random.default_rng(0)
    angle = random.uniform(0, 3, 200)
    arc = np.column_stack([3 * np.cos(angle), 3 * np.sin(angle), angle]).round(3)
    sides = np.where(angle < 1.5, "east", "west")
    rows = [f"{x},{y},{z},{sides[n]},p{n}\n" for n, (x, y, z) in enumerate(arc)]
    Path("arc.csv").write_text("x,y,z,side,name\n" + "".join(rows))
    Path("sides.txt").write_text("\n".join(sides))
    np.save("arc.npy", arc)
    x, y = random.uniform(0, 10, (2, 400))
    np.save("ground.npy", np.column_stack([x, y, np.sin(x / 2) * np.cos(y / 3)]).round(3))
    orbitlib.OrbitManifold(dim=1, fields="constant", max_steps=2).fit(arc).save("line.safetensors")


def default_name(command):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([*command.split(), "--out", "store", "--dry-run"]) == 0
    return re.match(r"Job (\S+)", output.getvalue())[1]


def parameters(module, name):
    """Their names, with `*` before those that can be given only by keyword."""
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    each = inspect.signature(found).parameters.values()
    positional = [p.name for p in each if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return " ".join([*positional, "*", *(p.name for p in each if p.kind == p.KEYWORD_ONLY)])


def record():
    with connect("store") as store:
        fingerprints = dict(store.sql("SELECT job, fingerprint FROM runs ORDER BY job").fetchall())
    commands = build_parser()._subparsers._group_actions[0].choices
    return {
        "fingerprints": fingerprints,
        "default_names": {line: default_name(line) for line in COMMANDS.strip().splitlines()},
        "flags": {name: " ".join(each._option_string_actions) for name, each in commands.items()},
        "signatures": {
            f"{module}:{name}": parameters(module, name)
            for module, names in DOCUMENTED.items()
            for name in names.split()
        },
    }


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=MODIFIED, deep=False)


if __name__ == "__main__":
    assert orbitlib.__version__ == "0.2.0"
    FOLDER.mkdir()
    os.chdir(FOLDER)
    write_models()
    write_data()
    shutil.copy(HERE / "jobs.toml", FOLDER)
    for file in FOLDER.rglob("*"):
        os.utime(file, (MODIFIED, MODIFIED))
    subprocess.run([sys.executable, "-m", "flows", "run", "jobs.toml"], check=True)
    (HERE / "recorded.json").write_text(json.dumps(record(), indent=2) + "\n")
    shutil.rmtree("store/_work", ignore_errors=True)
    with tarfile.open(HERE / "night.tar.xz", "w:xz") as archive:
        for entry in sorted(FOLDER.iterdir()):
            archive.add(entry, entry.name, filter=anonymous)
    shutil.rmtree(FOLDER)
