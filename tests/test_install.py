"""The command works from an installed copy, even beside a user's own `tasks.py` and `flows/`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pictures import picture
from tests.servers import ROOT

PACKAGES = ("orbitlib", "tasks", "flows")


def run(*command, **options):
    ending = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert ending.returncode == 0, ending.stdout + ending.stderr
    return ending


def files_of(folder):
    found = (file for package in PACKAGES for file in (folder / package).rglob("*.*"))
    return {f.relative_to(folder): f.read_bytes() for f in found if "__pycache__" not in f.parts}


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for package in PACKAGES:
        shutil.copytree(ROOT / package, folder / package)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def install(what, environment):
    """Into a new environment, which borrows this one's libraries but not its orbitlib."""
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text("\n".join(p for p in sys.path if p.endswith("-packages")))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-index"]
    run(environment / "bin/python", "-m", "pip", "install", *options, what, cwd=environment)
    assert files_of(site) == files_of(ROOT)
    return environment / "bin/orbit"


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work/flows").mkdir(parents=True)
    for name in ("tasks.py", "flows/__init__.py"):
        (tmp_path / "work" / name).write_text("raise SystemExit('the wrong module was imported')")
    return tmp_path / "work"


def test_from_a_wheel(source, work, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)
    orbit = install(*source.glob("dist/*.whl"), tmp_path / "environment")
    Path(work, "one.png").write_bytes(picture(0))
    flags = ["--model", "timm/resnet18.a1_in1k", "--out", "store", "--report", "report.html"]
    variables = os.environ | {"PREFECT_HOME": str(tmp_path / "prefect")}
    assert "1 computed" in run(orbit, "lyapunov", "one.png", *flags, cwd=work, env=variables).stdout
    assert (work / "report.html").exists()


def test_from_a_git_url(source, work, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
        run(*git, *step, cwd=source)
    orbit = install(f"git+file://{source}", tmp_path / "environment")
    ending = run(orbit, "ensemble", "--widths", 2, "--out", "store", "--dry-run", cwd=work)
    assert "would sweep" in ending.stdout
