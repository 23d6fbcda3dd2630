"""A user's own model and transform, through the command."""

import re
import runpy

import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

from tests.pictures import samples, write_folders
from tests.servers import ROOT

CODE = """
from torch import nn
from torchvision.transforms import CenterCrop, Compose, Resize, ToTensor

crop = Compose([Resize(9), CenterCrop(8), ToTensor()])

def val(picture):
    return crop(picture) * 2 - 1

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.out = nn.Conv2d(3, 7, 3), nn.Linear(7, 5)

    def forward(self, x):
        vector = self.body(x).tanh().mean((2, 3))
        return vector, self.out(vector)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    write_folders(tmp_path / "in", samples(4))
    (tmp_path / "net.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_each_open_question_is_asked_until_the_rows_are_the_users_own(orbit, folder):
    command = ["lyapunov", "in", "--out", "store", "--model", "net.py:Net", "--features"]
    for flag in (["--weights", "random"], ["--transform", "net.py:val"], ["--logits", 1]):
        assert flag[0] in orbit.refuses(*command)
        command += flag
    assert "8×8 RGB, mean 0.5,0.5,0.5, std 0.5,0.5,0.5" in orbit(*command).err
    own = runpy.run_path("net.py")
    torch.manual_seed(0)
    model = own["Net"]()
    rows = orbit.query("store", "SELECT path, predicted, features FROM lyapunov")
    assert len(rows) == 4
    for path, predicted, features in rows:
        vector, logits = model(own["val"](Image.open(folder / "in" / path).convert("RGB"))[None])
        assert predicted == logits.argmax()
        assert features == pytest.approx(vector[0].tolist(), abs=1e-5)
    (folder / "net.py").write_text(CODE.replace("Resize(9)", "Resize(10)"))
    assert "and reuse 0" in orbit(*command, "--dry-run").out


def test_a_refused_stem_points_to_an_example_that_loads_it(bare_orbit, folder):
    model = torchvision.models.resnet18()
    model.conv1 = nn.Conv2d(3, 64, 3, bias=False)
    model.fc = nn.Sequential(nn.Linear(512, 64), nn.ReLU(), nn.Dropout(), nn.Linear(64, 10))
    torch.save(model.state_dict(), "cifar.pt")
    command = ["lyapunov", "in", "--out", "store", "--weights", "cifar.pt", "--dry-run"]
    said = bare_orbit.refuses(*command, "--model", "resnet18")
    heading, page = re.search(r'"(.+)" in (docs/\w+\.md)', said).groups()
    section = (ROOT / page).read_text("utf-8").partition(f"# {heading}\n")[2]
    (folder / "net.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
    assert "depth 17" in bare_orbit(*command, *re.search("`(--model .*?)`", section)[1].split()).out


def test_a_jobs_files_models_are_checked_first_and_loaded_once(orbit, folder):
    def write(second):
        top = 'out = "store"\nkind = "lyapunov"\nimages = "in"\nweights = "random"\nimage_size = 16'
        tables = f'[jobs.a]\nmodel = "resnet18"\n[jobs.b]\nmodel = "{second}"'
        (folder / "jobs.toml").write_text(f"{top}\n{tables}")

    write("resnet-18")
    assert "No job was started" in orbit.refuses("run", "jobs.toml")
    assert not list(folder.glob("store/lyapunov"))
    write("resnet18")
    assert orbit("run", "jobs.toml").err.count("Loading") == 2
    unchanged = orbit("run", "jobs.toml").err
    assert (unchanged.count("Loading"), unchanged.count("Input: torchvision's recipe")) == (0, 2)
    write("resnet-18")
    said = orbit("run", "jobs.toml", status=1).err
    assert said.index("Job b failed") < said.index("Nothing has changed")
    assert "Did you mean resnet18" in orbit("runs", "store").out


FAINT = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, steps=0, detaches=False):
        super().__init__()
        self.body, self.out = nn.Conv2d(3, 7, 3), nn.Linear(7, 3)
        self.steps, self.detaches = steps, detaches

    def forward(self, x):
        state = self.body(x)
        state = state + (state.tanh().detach() if self.detaches else state.tanh())
        for _ in range(self.steps):
            state = state * 1e-20
        return torch.sigmoid(self.out(state.mean((2, 3))))
"""


@pytest.fixture
def faint(folder):
    (folder / "net.py").write_text(FAINT)
    model = ["--model", "net.py:Net", "--weights", "random", "--image-size", 8]
    return ["lyapunov", "in", "--out", "store", *model]


def test_a_derivative_that_is_not_the_models_is_refused_unless_none_is_needed(bare_orbit, faint):
    command = [*faint, "--dry-run", "--model-args", "detaches=true"]
    assert "off a real difference" in bare_orbit.refuses(*command)
    bare_orbit(*command, "--top-k", 0)


def test_growth_beyond_float64_is_null_and_sigmoids_do_not_compete(orbit, faint, folder):
    (folder / "classes.txt").write_text("ant\nbee\ncat\n")
    orbit(*faint, "--model-args", "steps=20", "--classes", "classes.txt")
    columns = "label, converged, exponent, spectrum, label_probability"
    torch.manual_seed(0)
    chances = runpy.run_path("net.py")["Net"]().out.bias.sigmoid().tolist()
    assert orbit.query("store", f"SELECT DISTINCT {columns} FROM lyapunov ORDER BY label") == [
        (label, False, None, [None], pytest.approx(chance))
        for label, chance in zip(("ant", "bee"), chances, strict=False)
    ]
