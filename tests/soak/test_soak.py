import subprocess
import sys

import pytest

from tests.servers import ROOT, started
from tests.soak.faults import PROCESSES, SLOW, STORAGE, deck
from tests.soak.nights import difference


def test_a_short_soak_deals_every_quick_kind_of_fault_and_finds_nothing():
    command = [sys.executable, "-m", "tests.soak", "--seed", 1, "--faults", 20]
    with started(*command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as soak:
        output = soak.communicate()[0]
    assert soak.returncode == 0, output
    assert [kind for kind in STORAGE | PROCESSES if f"{kind}: " not in output] == []


def test_the_seed_fixes_the_faults_and_the_long_soak_kills_fifty_drivers():
    assert deck(1, 1000) == deck(1, 1000) != deck(2, 1000)
    kinds = [kind for kind, _ in deck(1, 1000)]
    assert len(kinds) == 1000
    assert kinds.count("driver") + kinds.count("supervisor") >= 50
    assert set(kinds) == {*STORAGE, *PROCESSES, *SLOW}


@pytest.mark.parametrize(
    "rows", [[], [{"x": [0.5]}] * 2, [{"x": [0.500001]}], [{"x": None}], [{"y": [0.5]}]]
)
def test_a_lost_doubled_or_changed_row_would_be_noticed(rows):
    wanted = {"table": [{"x": [0.5]}]}
    assert difference({"table": [{"x": [0.5]}]}, wanted) is None
    assert difference({"table": rows}, wanted).startswith("/table")
