from pathlib import Path

import pytest
import yaml

from tests.infra.image import instructions


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def load(root):
    return lambda name: yaml.safe_load((root / "infra" / name).read_text())


@pytest.fixture(scope="session")
def dockerfile():
    return instructions()


@pytest.fixture(scope="session")
def installed(dockerfile):
    """What the image asks an installer for."""

    def packages(installer):
        steps = [step for key, text in dockerfile if key == "RUN" for step in text.split("&&")]
        asked = [step.partition(f"{installer} install")[2] for step in steps]
        words = [word.strip('"') for text in asked for word in text.split()]
        return [word for word in words if word[0] not in "-/"]

    return packages
