import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import save_file

from flows.cli import main
from orbitlib.store.query import connect
from tests import servers
from tests.networks import randomised
from tests.servers import started


@dataclass
class Ending:
    status: int
    out: str
    err: str


@dataclass
class Night(Ending):
    """How a command ended, and a copy of the store as it left that.

    A story of several nights is played once, by a fixture that only records them. Each of its
    checks is then a test of its own.
    """

    store: Path

    @classmethod
    def of(cls, store, *words):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            status = main([*map(str, words), "--out", str(store)])
        return cls(status, out.getvalue(), err.getvalue(), copy_of(store))

    def query(self, sql):
        assert (self.status, "Traceback" in self.err) == (0, False), self.err
        with connect(self.store) as views:
            return views.sql(sql).fetchall()

    def last_run(self, columns="rows, computed"):
        return self.query(f"SELECT {columns} FROM runs ORDER BY finished")[-1]


def copy_of(folder):
    return shutil.copytree(folder, Path(tempfile.mkdtemp(dir=folder.parent), folder.name))


class Orbit:
    """The command, run in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *words, status=0):
        self._capsys.readouterr()
        ending = Ending(main([str(word) for word in words]), *self._capsys.readouterr())
        assert ending.status == status, ending.err
        assert "Traceback" not in ending.err
        return ending

    def refuses(self, *words):
        """The one line that explains exit status 2."""
        (line,) = [x for x in self(*words, status=2).err.splitlines() if x.startswith("orbit: ")]
        return line

    def query(self, store, sql):
        rows = json.loads(self("query", store, sql, "--format", "json").out)
        return [tuple(row.values()) for row in rows]

    def last_run(self, store, columns="rows, computed, reused, rejected"):
        return self.query(store, f"SELECT {columns} FROM runs ORDER BY finished")[-1]


@pytest.fixture
def bare_orbit(capsys):
    """For commands that must end before Ray or Prefect start."""
    return Orbit(capsys)


@pytest.fixture
def orbit(capsys, cluster, prefect_api):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: prefect_api}):
        yield Orbit(capsys)


@pytest.fixture
def spawn(tmp_path):
    """Start the command as a process. Its output is in the file `log`."""
    with contextlib.ExitStack() as stack:

        def start(*words, **variables):
            log = tmp_path / f"{len(list(tmp_path.glob('*.log')))}.log"
            process = stack.enter_context(
                started(
                    *(sys.executable, "-m", "flows", *words),
                    env=os.environ | variables,
                    stdout=stack.enter_context(log.open("w")),
                    stderr=subprocess.STDOUT,
                )
            )
            process.log = log
            return process

        yield start


@pytest.fixture
def inbox():
    with servers.inbox() as found:
        yield found


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("weights") / "resnet18.safetensors"
    save_file(randomised(torchvision.models.resnet18(num_classes=5)).state_dict(), file)
    return file


@pytest.fixture(scope="session")
def small(weights):
    """Flags for a model that takes milliseconds an image."""
    return ["--model", "resnet18", "--weights", weights, "--image-size", 16]
