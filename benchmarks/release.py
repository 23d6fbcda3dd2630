"""The first release's code, as a peer that runs in a process of its own."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

COMMIT = "a8534ff"


@contextlib.contextmanager
def checkout(given: str | None = None) -> Iterator[Path | None]:
    """The folder given, or else that commit out of git; None if this is no clone."""
    if given:
        yield Path(given).resolve()
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            packed = subprocess.check_output(
                ["git", "archive", COMMIT], cwd=Path(__file__).parents[1]
            )
        except (OSError, subprocess.CalledProcessError):
            yield None
            return
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            archive.extractall(folder, filter="data")
        yield Path(folder)


def run_in(folder: Path, script: str, *arguments: object) -> Any:
    """The JSON that the script prints last, with that folder's code first on its path."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    printed = subprocess.check_output(command, cwd=folder, env=os.environ | {"PYTHONPATH": ""})
    return json.loads(printed.splitlines()[-1])
