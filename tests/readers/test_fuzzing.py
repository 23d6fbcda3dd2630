import subprocess
import sys

from tests.servers import ROOT


def test_mutated_files_give_a_result_or_a_clear_error():
    command = [sys.executable, "-m", "tests.fuzzing", "3000"]
    ending = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ending.returncode == 0, ending.stdout + ending.stderr[-2000:]
    assert "'read'" in ending.stdout
