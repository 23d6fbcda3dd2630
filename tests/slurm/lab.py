"""A real Slurm, with the hosts login, n1, n2 and n3, which cannot reach this machine's network."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.servers import ROOT, started

_PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
_UNSHARE = ["unshare", "-n", "-m", "-u", "-p", "-f", "--mount-proc", "--kill-child"]


class Lab:
    """Every host has `folder` and this project at their usual paths, and `home` as its home."""

    def __init__(self, folder, variables, process):
        self.folder, self.home, self._variables = folder, folder / "home", variables
        self._bridge = process.children()[0]
        firsts = {}
        for each in process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                firsts[(each.cmdline() or [""])[0]] = each
        self._hosts = {name: firsts[f"host-{name}"] for name in ("login", "n1", "n2", "n3")}

    def start(self, script, host="login", folder=None, variables=None, **options):
        """A shell script as a process, whose output is text."""
        enter = ["nsenter", "-t", str(self._hosts[host].pid), "-n", "-m", "-u", "-i", "-p"]
        command = [*enter, "env", "-C", str(folder or self.folder), "bash", "-c", script]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
        environment = self._variables | (variables or {})
        return psutil.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, text=True, **options
        )

    def run(self, script, host="login", **options):
        """The output of a script that must succeed."""
        process = self.start(script, host, **options)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        return output.strip()

    def processes(self, host):
        return self._hosts[host].children(recursive=True)

    def link(self, host, is_up):
        """Off the bridge, its packets vanish, and no connection is told."""
        change = ["master", "br0"] if is_up else ["nomaster"]
        enter = ["nsenter", "-t", str(self._bridge.pid), "-n"]
        subprocess.run(
            [*enter, "ip", "link", "set", host, *change], env=self._variables, check=True
        )


@contextlib.contextmanager
def slurm_lab(folder, **variables):
    """Skips the test where there is no Slurm, or no right to make namespaces."""
    programs = ("slurmctld", "slurmd", "srun", "munged", "ip", "unshare", "nsenter")
    if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
        pytest.skip(f"{missing[0]} is not installed")
    if os.geteuid() or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        pytest.skip("Slurm's hosts need root, and namespaces")
    (folder / "home").mkdir()
    variables = {
        "PATH": _PATH,
        "HOME": str(folder / "home"),
        "LANG": "C.UTF-8",
        "SLURM_CONF": "/mnt/slurm/slurm.conf",
        "HF_HUB_OFFLINE": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    } | variables
    command = [*_UNSHARE, "bash", Path(__file__).with_suffix(".sh"), folder, ROOT, sys.prefix]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started(*command, env=variables, text=True, **pipes) as process:
        assert process.stdout.readline() == "ready\n"
        yield Lab(folder, variables, process)
