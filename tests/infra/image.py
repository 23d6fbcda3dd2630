"""`make test-image`: the Dockerfile's own steps without Docker, and then the demo in the result.

It needs root, `debootstrap`, `ip`, 10 GB in TMPDIR, and a Python of the image's version that was
built from source, as pyenv's is. Debian's own would bring libraries that the base image lacks.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).parents[2]
BASE_PACKAGES = (
    "ca-certificates,netbase,tzdata,libbz2-1.0,libdb5.3,libffi8,libgdbm6,liblzma5,libncursesw6,"
    "libreadline8,libsqlite3-0,libssl3,libuuid1,zlib1g"
)
"""What `python:slim` adds to Debian, for the interpreter's own modules."""
HOST_FILES = ("/etc/hosts", "/etc/resolv.conf", "/etc/ssl/certs/ca-certificates.crt")
CHECKS = (
    "pip check",
    "orbit demo --out store",
    "orbit export store --job terrain --output dem.tif --resolution 100",
    "orbit export store --job terrain --output points.laz",
    "python -c 'import boto3, pye57; from transformers import ResNetModel'",
)


def instructions():
    """The Dockerfile's, in order, as (keyword, arguments)."""
    lines = (SOURCE / "infra/Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [tuple(line.split(maxsplit=1)) for line in lines if line and not line.startswith("#")]


class Image:
    """A folder, and the settings that the instructions so far have made."""

    def __init__(self, root):
        self.root, self.user, self.folder, self.command = root, "0", "/", None
        self.variables = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "LANG": "C.UTF-8"}

    def follow(self, keyword, text):
        print(f"\n== {keyword} {text}", flush=True)
        match keyword:
            case "FROM":
                self._bootstrap(*re.fullmatch(r"python:([\d.]+)-slim-(\w+)", text).groups())
            case "RUN":
                self._build(
                    *re.fullmatch(r"(?:--mount=type=bind,target=(\S+))?(.*)", text).groups()
                )
            case "ENV":
                self.variables |= dict(pair.split("=", 1) for pair in shlex.split(text))
            case "USER":
                self.user = text
            case "WORKDIR":
                self.folder = text
            case "CMD":
                self.command = shlex.join(json.loads(text))
            case _:
                sys.exit(f"{__file__} does not know the instruction {keyword}.")

    def _bootstrap(self, version, suite):
        python, prefix = f"python{version}", Path(sys.base_prefix)
        if prefix == Path("/usr") or not (prefix / "bin" / python).exists():
            sys.exit(f"Set PYTHON to a {python} that was built from source, such as pyenv's.")
        minimal = ["--variant=minbase", f"--include={BASE_PACKAGES}"]
        subprocess.run(["debootstrap", *minimal, suite, self.root], check=True)
        for file in HOST_FILES:
            shutil.copy(file, f"{self.root}{file}")
        local, bare = self.root / "usr/local", shutil.ignore_patterns("site-packages", "test")
        for folder in ("lib", "include"):
            shutil.copytree(prefix / folder / python, local / folder / python, ignore=bare)
        for file in (prefix / "bin" / python, *prefix.glob("lib/libpython*.so*")):
            shutil.copy(file, local / file.relative_to(prefix))
        (local / "bin/python").symlink_to(python)
        self.run("ldconfig && python -m ensurepip --default-pip")

    def _build(self, source, command):
        """pip keeps this machine's PIP_ variables, and sees the folders that they name."""
        pip = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
        wheels = [each for each in pip.get("PIP_FIND_LINKS", "").split() if Path(each).is_dir()]
        mounts = {folder: folder for folder in wheels} | ({source: SOURCE} if source else {})
        self.run(command, pip, mounts, has_network=True)

    def run(self, command, variables=(), mounts=(), has_network=False):
        """Its mounts and its processes end with it."""
        steps = [] if has_network else [["ip", "link", "set", "lo", "up"]]
        for kind, place in (("proc", "proc"), ("sysfs", "sys"), ("tmpfs", "dev/shm")):
            steps.append(["mount", "-t", kind, kind, f"{self.root}/{place}"])
        for place, folder in dict(mounts).items():
            steps.append(["mount", "--mkdir", "-o", "bind,ro", str(folder), f"{self.root}{place}"])
        settings = [f"{name}={value}" for name, value in (self.variables | dict(variables)).items()]
        inside = ["env", "-i", "-C", self.folder, *settings, "sh", "-c", command]
        steps.append(["chroot", f"--userspec={self.user}", str(self.root), *inside])
        apart = ["--mount", "--pid", "--fork", "--kill-child", *([] if has_network else ["--net"])]
        script = " && ".join(map(shlex.join, steps))
        if subprocess.run(["unshare", *apart, "sh", "-c", script]).returncode:
            sys.exit(f"This failed in the image: {command}")


def main():
    if os.geteuid() or not shutil.which("debootstrap"):
        sys.exit("This needs root, and Debian's debootstrap.")
    with tempfile.TemporaryDirectory() as folder:
        image = Image(Path(folder, "root"))
        for keyword, text in instructions():
            image.follow(keyword, text)
        for command in (image.command, *CHECKS):
            print(f"\n== {command}", flush=True)
            image.run(command)
    print("\nThe image works.")


if __name__ == "__main__":
    main()
