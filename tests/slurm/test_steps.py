"""Who runs a command under Slurm, and with how much of the machine. Nothing here starts Ray."""

import json
import os
import shlex

import pytest

from flows.cli import main

pytestmark = pytest.mark.xdist_group("slurm")

# In the place of `orbit`'s commands, one that prints what its Ray would get, and fails with 3.
PROBE = """
import json, os, sys, time
from flows import step
from tasks.cluster import slurm

def command():
    head = slurm.Head.current()
    found = {"nodes": head.nodes, "cpus": head.share.threads, "gpus": head.share.gpus}
    found |= {"megabytes": head.share.memory >> 20, "is_open": head.is_open}
    found |= {"minutes": round(min(slurm.end_of_job() - time.time(), 6000) / 60)}
    found |= {name: os.environ[name] for name in ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES")}
    print(json.dumps(found))
    return 3

step.ARRIVAL_SECONDS = float(os.environ.get("PATIENCE", 60))
sys.exit(step.as_one(command))
"""
TWO = min(2, len(os.sched_getaffinity(0)))


@pytest.fixture
def probe(lab):
    """What the tasks of a script found, and all its output."""
    (lab.folder / "probe.py").write_text(PROBE)

    def run(script, **variables):
        output = lab.start(script.replace("PROBE", "python probe.py"), variables=variables)
        output = output.communicate()[0]
        assert "Traceback" not in output
        assert not list(lab.home.glob(".orbit*"))
        return [json.loads(line) for line in output.splitlines() if line[:1] == "{"], output

    return run


BATCH = "--output=batch.log --wrap 'PROBE' >/dev/null; sleep 0.5; until [ -z \"$(squeue -h)\" ]"
BATCH += "; do sleep 0.2; done; cat batch.log; rm batch.log"


@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        (
            "srun -c1 --mem=2G --time=7 PROBE",
            {"cpus": 1, "megabytes": 2048, "minutes": 7, "is_open": False}
            | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        ),
        ("srun -c2 taskset -c 0 PROBE", {"cpus": 1, "megabytes": 6000, "minutes": 100}),
        (
            "srun -N1 -n2 --gres=gpu:2 --mem-per-cpu=1G PROBE",
            {"nodes": 1, "cpus": TWO, "gpus": 2, "megabytes": 2048, "is_open": False},
        ),
        (
            "srun -N1 -n2 --gpus-per-task=1 --mem=4G PROBE",
            {"nodes": 2, "cpus": 1, "gpus": 1, "megabytes": 2048, "is_open": True},
        ),
        ("srun -N2 -n3 --mem=4G PROBE", {"nodes": 2, "cpus": TWO, "megabytes": 4096}),
        ("salloc -N2 -c2 srun -N1 -n1 -c1 --mem=1G PROBE", {"cpus": 1, "megabytes": 1024}),
        (f"sbatch -N1 -n2 --mem=3G {BATCH}", {"nodes": 1, "cpus": TWO, "megabytes": 3072}),
    ],
)
def test_one_task_runs_the_command_with_what_slurm_gave(probe, script, wanted):
    (found,), _ = probe(script)
    assert {name: found[name] for name in wanted} == wanted


def test_each_task_of_an_array_has_its_own_cluster_and_limit(probe):
    batch = BATCH.replace("'PROBE'", "'srun PROBE'").replace(
        ">/dev/null;",
        ">id; scontrol update job=$(<id)_0 TimeLimit=3; scontrol release $(<id);",
    )
    found, _ = probe(f"sbatch --parsable -H --array=0-1 -N2 -t9 --open-mode=append {batch}")
    assert sorted((each["nodes"], each["minutes"]) for each in found) == [(2, 3), (2, 9)]


def test_a_script_goes_the_same_way_in_every_task(probe):
    found, output = probe("srun -N2 bash -c 'PROBE; echo first $?; PROBE || echo second'")
    assert [each["nodes"] for each in found] == [2, 2]
    assert (output.count("first 3"), output.count("second")) == (2, 2)


def test_tasks_with_commands_of_their_own_each_run_theirs(probe):
    found, _ = probe("srun -N1 -n2 --mem=2G bash -c 'PROBE $SLURM_PROCID'")
    assert [(each["nodes"], each["cpus"], each["megabytes"]) for each in found] == [
        (1, 1, 1024)
    ] * 2


@pytest.mark.parametrize(
    ("rank", "warning"), [(0, "Going on without 1 of"), (1, "Task 1 runs by itself")]
)
def test_a_task_that_never_arrives_is_not_awaited_for_ever(probe, rank, warning):
    (found,), output = probe(
        f"srun -N2 bash -c '[ $SLURM_PROCID = {rank} ] && PROBE'", PATIENCE="1"
    )
    assert (found["nodes"], warning in output, "ORBIT_SLURM_DIR" in output) == (1, True, True)


def test_a_shell_in_a_terminal_waits_for_no_other_task(probe):
    typed = shlex.quote("srun -n2 --pty bash -c '[ -t 0 ] && echo && PROBE; true'")
    (found,), output = probe(f"mkfifo keyboard; script -qc {typed} /dev/null <>keyboard")
    assert (found["nodes"], "Going on" in output) == (1, False)


def test_any_command_runs_once_and_gives_the_step_its_status(lab):
    output = lab.run("srun -N2 -n3 --kill-on-bad-exit orbit runs nowhere; echo status $?")
    assert (output.count("orbit: "), output.splitlines()[-1]) == (1, "status 2")


SWEEP = "orbit ensemble --widths 2 --variances 1 --out store"


def test_slurm_tries_the_flags_of_a_dry_run_as_text(lab):
    flags = shlex.quote("--nodes=2 --comment '$(touch made); `touch made`'")
    assert "on nodes n[" in lab.run(f"{SWEEP} --dry-run --slurm {flags}")
    assert not (lab.folder / "made").exists()
    output = lab.run(f"{SWEEP} --dry-run --slurm -pnowhere; echo status $?")
    assert ("Invalid partition" in output, output.splitlines()[-1]) == (True, "status 2")


def test_a_night_that_gets_no_allocation_by_its_deadline_is_recorded(lab):
    output = lab.run(f"{SWEEP} --deadline 2 --slurm --begin=now+600; orbit runs store; squeue -h")
    assert "failed: Slurm did not start the night" in output.splitlines()[-1]


@pytest.mark.parametrize(
    ("top", "own", "words"),
    [
        ('slurm = "--nodes=2 reboot"', "", '"reboot" is no flag'),
        ('slurm = "-p gpu -- x"', "", '"--" is no flag'),
        ('slurm = "--comment \'open"', "", "no closing quotation"),
        ('slurm = ["-N2"]', "", "it should be one text"),
        ("", 'slurm = "-N2"', "Move slurm to the top"),
        ('slurm = "-N2"', "", "srun, which is not on the PATH"),
    ],
)
def test_flags_that_cannot_be_used_are_refused(top, own, words, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    file = tmp_path / "jobs.toml"
    file.write_text(f'out = "store"\n{top}\n[jobs.sweep]\nkind = "ensemble"\n{own}')
    assert main(["run", str(file)]) == 2
    assert words in capsys.readouterr().err
