"""Each command that infra/ and its page give, parsed by its own program and not run."""

import re
import shlex

import click
import pytest
from cyclopts import CycloptsError
from prefect.cli._app import _app as prefect_command
from ray.scripts.scripts import cli as ray_command

from flows.cli.arguments import build_parser
from orbitlib.errors import InputError


def parse_ray(words):
    command = ray_command
    while isinstance(command, click.Group):
        command, words = command.commands[words[0]], words[1:]
    if entrypoint := command.make_context("ray", words).params.get("entrypoint"):
        parse(entrypoint)


PARSERS = {
    "orbit": build_parser().parse_args,
    "prefect": lambda words: prefect_command.parse_args(words, exit_on_error=False),
    "ray": parse_ray,
}


def parse(words):
    PARSERS[words[0]](list(words[1:]))


def test_every_command_parses(root, load):
    launcher = load("ray-aws.yaml")
    (keeper,) = load("kubernetes/prefect-worker.yaml")["spec"]["template"]["spec"]["containers"]
    blocks = re.findall(r"```sh\n(.*?)```", (root / "docs/cluster.md").read_text(), re.DOTALL)
    lines = [
        *launcher["head_start_ray_commands"],
        *launcher["worker_start_ray_commands"],
        load("kubernetes/ray-job.yaml")["spec"]["entrypoint"],
        *"".join(keeper["args"] + blocks).splitlines(),
    ]
    commands = [shlex.split(line, comments=True) for line in lines]
    assert PARSERS.keys() <= {words[0] for words in commands}
    for words in commands:
        assert all((root / word).is_file() for word in words if word.startswith("infra/")), words
        if words[0] in PARSERS:
            parse(words)


@pytest.mark.parametrize(
    "line",
    ["ray start --heed", "prefect worker start --poll x", "ray job submit -- orbit run --dry x"],
)
def test_a_wrong_flag_would_be_noticed(line):
    with pytest.raises((click.UsageError, CycloptsError, InputError)):
        parse(line.split())
