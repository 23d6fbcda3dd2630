"""Make an environment with the lowest versions that pyproject.toml allows, in the folder given.

It borrows everything else from this one. That includes torch, which is too large to install twice.
"""

import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

_BORROWED = {"torch", "torchvision"}


def lowest_pins(project):
    """A dependency without a lower bound is an error: nothing would say what it needs."""
    extras = project["optional-dependencies"]
    needs = map(Requirement, project["dependencies"] + extras["e57"] + extras["hf"])
    for need in {need.name: need for need in needs}.values():  # an extra may raise a bound
        (lowest,) = (bound.version for bound in need.specifier if bound.operator == ">=")
        if need.name not in _BORROWED:
            yield f"{need.name}{''.join(f'[{extra}]' for extra in need.extras)}=={lowest}"


def main(folder):
    root = Path(__file__).parents[1]
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(
        f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    )
    pip = [folder / "bin/python", "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    subprocess.run([*pip, *lowest_pins(project)], check=True)
    subprocess.run([*pip, "--no-deps", "--editable", root], check=True)  # for the `orbit` command


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
