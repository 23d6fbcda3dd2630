import tomllib

import pytest
from docker.utils.build import exclude_paths
from packaging.requirements import Requirement


@pytest.fixture(scope="module")
def project(root):
    return tomllib.loads((root / "pyproject.toml").read_text())


def test_the_build_sees_the_wheels_sources_and_nothing_else(root, project):
    lines = (root / ".dockerignore").read_text().splitlines()
    rules = [line for line in lines if not line.startswith("#")]
    context = exclude_paths(str(root), rules, "infra/Dockerfile")
    wanted = {"pyproject.toml", project["project"]["readme"], "LICENSE"}
    wanted |= {"infra/Dockerfile", ".dockerignore"}  # Docker always sends these
    for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        files = [file for file in (root / package).rglob("*") if "__pycache__" not in file.parts]
        wanted |= {str(file.relative_to(root)) for file in files if file.is_file()}
    assert {path for path in context if (root / path).is_file()} == wanted


def test_the_pins_satisfy_the_project(installed, project, dockerfile):
    needs = {need.name: need for need in map(Requirement, project["project"]["dependencies"])}
    pins = {pin.name: pin for pin in map(Requirement, installed("pip")) if pin.specifier}
    assert {"torch", "ray"} <= pins.keys()
    for name, pin in pins.items():
        (exactly,) = pin.specifier
        assert exactly.version in needs[name].specifier
        assert pin.extras >= needs[name].extras
    python = dockerfile[0][1].removeprefix("python:").partition("-")[0]
    assert python in Requirement("python" + project["project"]["requires-python"]).specifier


def test_it_has_every_extra_that_is_for_users(project, dockerfile):
    extras = sorted(project["project"]["optional-dependencies"].keys() - {"test", "lint"})
    assert any(text.endswith(f'"/source[{",".join(extras)}]"') for _, text in dockerfile)


def test_the_cpu_kernel_can_be_compiled(installed, dockerfile):
    assert {"gcc", "libc6-dev"} <= set(installed("apt-get"))
    assert [key for key, _ in dockerfile].count("FROM") == 1


def test_it_runs_as_a_user_and_with_the_token_on(dockerfile):
    last = dict(dockerfile)
    assert int(last["USER"]) > 0  # Kubernetes can enforce runAsNonRoot only on a number
    assert "RAY_AUTH_MODE=token" in last["ENV"].split()
    assert not {"EXPOSE", "ENTRYPOINT"} & last.keys()
