"""Writes `night.tar.xz` and `recorded.json`. They are never rewritten; this is their provenance.

Run it as a script, with a checkout of release 0.3.0 as PYTHONPATH. The inputs are those of 0.2.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np

import orbitlib

HERE = Path(__file__).resolve().parent
FOLDER = Path("/tmp/orbitlib-release-0.3")
spec = importlib.util.spec_from_file_location("earlier", HERE.parent / "0.2/write.py")
spec.loader.exec_module(earlier := importlib.util.module_from_spec(spec))
earlier.DOCUMENTED["orbitlib"] += " OrbitAtlas.height compare_surfaces"
earlier.COMMANDS = earlier.COMMANDS.replace(":build", ":build --image-size 8")
earlier.COMMANDS = earlier.COMMANDS.replace("from tuned", "from photos")
earlier.COMMANDS += "fit ground.npy\nfit ground.npy --crs EPSG:32610\n"


def scan(seed, pile):
    x, y, noise = np.random.default_rng(seed).uniform(0, [20, 20, 0.02], (900, 3)).T
    z = np.sin(x / 4) * np.cos(y / 6) + pile * np.maximum(1 - np.hypot(x - 9, y - 11) / 4, 0)
    np.save("ground.npy", np.column_stack([500_000 + x, 4_000_000 + y, z + noise]).round(3))


def night():
    for file in FOLDER.rglob("*"):
        if "store" not in file.parts:
            os.utime(file, (earlier.MODIFIED, earlier.MODIFIED))
    subprocess.run([sys.executable, "-m", "flows", "run", "jobs.toml"], check=True)


if __name__ == "__main__":
    assert orbitlib.__version__ == "0.3.0"
    FOLDER.mkdir()
    os.chdir(FOLDER)
    earlier.write_models()
    earlier.write_data()
    earlier.write_folders(Path("few"), earlier.samples(4))
    shutil.copy(HERE / "jobs.toml", FOLDER)
    scan(0, pile=0)
    night()
    scan(1, pile=2)
    min(Path("few").rglob("*.png")).unlink()
    night()
    (HERE / "recorded.json").write_text(json.dumps(earlier.record(), indent=2) + "\n")
    shutil.rmtree("store/_work", ignore_errors=True)
    with tarfile.open(HERE / "night.tar.xz", "w:xz") as archive:
        for entry in sorted(FOLDER.iterdir()):
            archive.add(entry, entry.name, filter=earlier.anonymous)
    shutil.rmtree(FOLDER)
