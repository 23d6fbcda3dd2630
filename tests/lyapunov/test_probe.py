"""Awkward forward passes, against each image's dense Jacobian."""

from collections import namedtuple

import pytest
import timm
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from orbitlib import InputError, load_model, lyapunov_exponents
from tests.networks import noise

BATCH = noise(3, 3, 5, 5) * torch.tensor([0.3, 1, 3]).view(3, 1, 1, 1)
Pair = namedtuple("Pair", "embedding logits")


class Net(nn.Module):
    def __init__(self, step=lambda block, x: block(x), pack=lambda vector, logits: logits):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(3, 7, 3, padding=1), nn.Conv2d(7, 7, 3, padding=1)
        self.out, self.step, self.pack = nn.Linear(7, 5), step, pack

    def hidden(self, x):
        return self.step(self.second, self.first(x).tanh())

    def forward(self, x):
        vector = self.hidden(x).mean((2, 3))
        return self.pack(vector, self.out(vector))


def log_growths(function):
    jacobians = [torch.autograd.functional.jacobian(function, x[None]) for x in BATCH]
    return torch.linalg.matrix_norm(torch.stack(jacobians).reshape(3, -1, 75), 2).log().double()


@pytest.mark.parametrize(
    ("step", "is_mixed"),
    [
        (lambda block, x: block(functional.batch_norm(x, None, None, training=True)), True),
        (lambda block, x: block(x / x.std()), True),
        (lambda block, x: checkpoint(block, x, use_reentrant=True), False),
    ],
)
def test_each_image_gets_its_own_value(step, is_mixed):
    model = Net(step)
    result = lyapunov_exponents(model, BATCH, tolerance=1e-4)
    truth = log_growths((model if is_mixed else Net()).hidden)
    assert torch.allclose(result.log_growth, truth, atol=1e-3)


@pytest.mark.parametrize(
    "step",
    [
        lambda block, x: block(functional.dropout(x, 0.5)),
        lambda block, x: x if torch.rand(()) < 0.2 else x + block(x),
    ],
)
def test_a_random_model_is_refused(step):
    with pytest.raises(InputError, match="dropout or other noise"):
        lyapunov_exponents(Net(step), BATCH)


@pytest.mark.parametrize(
    ("pack", "choice"),
    [
        (lambda vector, logits: (vector, logits), 1),
        (lambda vector, logits: {"embedding": vector, "scores": logits}, "scores"),
        (lambda vector, logits: {"embedding": vector, "logits": logits}, None),
        (Pair, None),
        (lambda vector, logits: logits.squeeze(), None),
    ],
)
def test_the_logits_are_named_or_chosen(pack, choice):
    model, plain = Net(pack=pack), Net()
    if choice is not None:
        with pytest.raises(InputError, match=r"several outputs.*--logits"):
            lyapunov_exponents(model, BATCH)
    result = lyapunov_exponents(model, BATCH, logits=choice, features=True, batch_size=2)
    assert torch.equal(result.predicted, plain(BATCH).argmax(1))
    assert torch.allclose(result.features, plain.hidden(BATCH).mean((2, 3)), atol=1e-6)


def test_a_second_input_is_named():
    class Conditioned(Net):
        def forward(self, x, age):
            return super().forward(x) + age

    with pytest.raises(InputError, match="second input, age"):
        lyapunov_exponents(Conditioned(), BATCH)


@pytest.mark.filterwarnings("ignore:.*has no classifier")
@pytest.mark.parametrize("kind", ["Dinov2", "ViT", "timm"])
def test_a_backbones_features_are_its_pooled_vector(kind, tmp_path):
    x = noise(2, 3, 16, 16)
    if kind == "timm":
        model = timm.create_model("test_vit", img_size=16, patch_size=8, num_classes=0).eval()
        truth = model(x)
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = getattr(transformers, f"{kind}Config")(**sizes, image_size=16, patch_size=8)
        backbone = transformers.AutoModel.from_config(config).eval()
        backbone.save_pretrained(tmp_path)
        model, truth = load_model(f"hf/{tmp_path}"), backbone(x).last_hidden_state[:, 0]
    result = lyapunov_exponents(model, x, features=True, max_iterations=1)
    assert result.predicted is None
    assert torch.allclose(result.features, truth, atol=1e-5)


@pytest.mark.parametrize("product", [torch.nn.functional.linear, lambda x, w: x @ w.T])
def test_a_cosine_heads_features_are_what_it_takes(product):
    class Cosine(torch.nn.Conv2d):
        def pooled(self, x):
            return torch.nn.functional.normalize(super().forward(x).tanh().mean((2, 3)))

        def forward(self, x):
            return 10 * product(self.pooled(x), noise(4, 6))

    model, x = Cosine(3, 6, 3), noise(2, 3, 8, 8)
    result = lyapunov_exponents(model, x, features=True, max_iterations=1)
    assert torch.allclose(result.features, model.pooled(x), atol=1e-6)
