"""C kernels, compiled for this processor when a process first needs them, in about a second.

Every kernel has a twin in torch, so a machine without a compiler loses only speed.
"""

from __future__ import annotations

import ctypes
import logging
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

_log = logging.getLogger("orbitlib")


def compiled(source: Path, user: str) -> ctypes.CDLL | None:
    """The library built from `source` by the compiler that CC names, else `cc`.

    Without one it is None, and the log says that `user` is the slower for it.
    """
    command = [*shlex.split(os.environ.get("CC") or "cc"), str(source)]
    command += ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    try:
        with tempfile.TemporaryDirectory() as folder:
            built = str(Path(folder, source.with_suffix(".so").name))
            subprocess.run([*command, "-o", built], check=True, capture_output=True, timeout=120)
            return ctypes.CDLL(built)
    except FileNotFoundError:
        _log.info("There is no C compiler (%s), so %s run more slowly.", command[0], user)
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or b"").decode(errors="replace").strip() or error
        _log.warning("%s did not compile, so %s run more slowly: %s", source.name, user, said)
    return None
