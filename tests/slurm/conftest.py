import pytest

from tests.slurm.lab import slurm_lab

LONG = "/run/a-folder-whose-name-leaves-no-room-for-the-sockets-of-ray"


@pytest.fixture(scope="session")
def lab(tmp_path_factory):
    """TMPDIR is long on every host, and /tmp is read-only on n2 and n3."""
    with slurm_lab(tmp_path_factory.mktemp("slurm"), TMPDIR=LONG) as lab:
        for host in ("login", "n1", "n2", "n3"):
            lab.run(f"mkdir {LONG}", host)
        for host in ("n2", "n3"):
            lab.run("mount -o remount,ro /tmp", host)
        yield lab
