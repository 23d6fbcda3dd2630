"""Users' own models, against dense float64 Jacobians."""

import pickle
import sys
import textwrap

import pytest
import timm
import torch
import torchvision
import transformers
from timm.models.convnext import ConvNeXt
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from orbitlib import InputError, load_model, lyapunov_exponents, prepare_images
from orbitlib.files.locations import Location
from orbitlib.lyapunov.models.networks import as_network
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from tests.networks import narrow_resnet, noise, randomised

FACTORY = """
from torch import nn
from layers import Swirl

class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, width, 3), Swirl(), nn.Conv2d(width, 5, 3), Swirl())
        self.out = nn.Linear(5, 7)

    def forward(self, x):
        return self.out(self.body(x).mean((2, 3)))

def build(width=4):
    return Net(width)
"""
LAYERS = "from torch import nn\nclass Swirl(nn.Module):\n    def forward(self, x): return x.sin()\n"


@pytest.fixture
def code(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    (tmp_path / "layers.py").write_text(LAYERS)
    return tmp_path


def hugging_face_resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=7
    )
    return transformers.ResNetForImageClassification(config)


def vit(code):
    model = VisionTransformer(8, 4, num_classes=7, embed_dim=12, depth=2, num_heads=2)

    def first_block(x):
        return model.blocks[0](model._pos_embed(model.patch_embed(x)))

    return model, model.forward_features, "blocks.0", first_block, (9, 10, 5)


def convnext(code):
    model = ConvNeXt(
        num_classes=7, depths=(1,) * 4, dims=(4, 6, 8, 8), patch_size=1, ls_init_value=1
    )
    return (
        model,
        model.forward_features,
        "stages.1",
        lambda x: model.stages[:2](model.stem(x)),
        (16, 17, 8),
    )


def hugging_face(code):
    model = hugging_face_resnet()
    base = model.resnet

    def first_stage(x):
        return base.encoder.stages[0](base.embedder(x))

    return (
        model,
        lambda x: base(x).last_hidden_state,
        "resnet.encoder.stages.0",
        first_stage,
        (7, 8, 4),
    )


def factory(code):
    model = load_model(f"{code}/net.py:build", "random", arguments={"width": 6})
    return model, model.body, "body.1", model.body[:2], (2, 3, 1)


@pytest.mark.parametrize("make", [vit, convnext, hugging_face, factory])
def test_hidden_logits_and_a_named_layer_match_a_dense_jacobian(make, code):
    torch.manual_seed(0)
    model, hidden, layer, up_to_layer, depths = make(code)
    model, batch = randomised(model).double(), noise(2, 3, 8, 8).double()
    ends = {
        "hidden": hidden,
        "logits": lambda x: getattr(y := model(x), "logits", y),
        layer: up_to_layer,
    }
    for (at, function), depth in zip(ends.items(), depths, strict=True):
        result = lyapunov_exponents(model, batch, 2, at=at, tolerance=1e-7)
        dense = [
            torch.autograd.functional.jacobian(function, x[None]).reshape(-1, 192) for x in batch
        ]
        truth = torch.linalg.svdvals(torch.stack(dense))[:, :2].log()
        assert result.depth == depth, at
        assert torch.allclose(result.spectrum * depth, truth, atol=1e-6), at
        assert torch.equal(result.predicted, ends["logits"](batch).argmax(1))
        if at != "logits":
            assert torch.allclose(result.layer_growth[:, -1], truth[:, 0], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "hidden", "depth"),
    [
        ("mobilenet_v3_small", lambda m, x: m.features(x), 52),
        ("squeezenet1_1", lambda m, x: m.classifier[:3](m.features(x)), 18),
        ("shufflenet_v2_x0_5", lambda m, x: nn.Sequential(*list(m.children())[:-1])(x), 50),
    ],
)
def test_the_state_before_pooling_is_found_however_it_is_pooled(name, hidden, depth):
    model, x = randomised(torchvision.models.get_model(name)), noise(1, 3, 32, 32)
    network = as_network(model, example=x)
    assert network.depth == depth
    assert torch.equal(network.trajectory(x).output, hidden(model, x))


class Opaque(torch.autograd.Function):
    """Its backward pass cannot be differentiated, and does not say so."""

    @staticmethod
    def forward(x):
        return 3 * x

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, cotangent):
        return 3 * cotangent.detach()

    @staticmethod
    def jvp(context, tangent):
        return 3 * tangent


@pytest.mark.parametrize("step", [nn.functional.hardsigmoid, Opaque.apply])
def test_a_layer_without_a_second_derivative_is_still_right(step):
    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x + step(x))

    model, x = Net(6, 4).double(), noise(1, 6).double()
    truth = torch.linalg.matrix_norm(torch.autograd.functional.jacobian(model, x)[0, :, 0], 2).log()
    assert float(lyapunov_exponents(model, x, at="logits").log_growth) == pytest.approx(
        float(truth), abs=1e-4
    )


def test_wrong_places_are_named():
    x = noise(1, 3, 8, 8)
    with pytest.raises(InputError, match=r'no layer "layer2\.0\.conv".*layer2\.0\.conv2'):
        lyapunov_exponents(narrow_resnet(), x, at="layer2.0.conv")
    with pytest.raises(InputError, match="2 times"):
        lyapunov_exponents(torchvision.models.resnet18(), x, at="layer1.0.relu")
    with pytest.raises(InputError, match="Give --at"):
        lyapunov_exponents(nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), x, at="hidden", depth=1)


def test_a_factorys_code_travels_with_its_model_and_decides_its_hash(code):
    def load(name=f"{code}/net.py:build", **options):
        return load_model(name, "random", **options)

    first, x = load(), noise(1, 3, 8, 8)
    assert not {"net", "layers"} & sys.modules.keys()
    assert load().code_hash == first.code_hash != load(arguments={"width": 5}).code_hash
    assert torch.equal(load("net:build", folder=str(code))(x), first(x))
    (code / "layers.py").write_text(LAYERS.replace("sin", "cos"))
    assert load().code_hash != first.code_hash
    assert not torch.equal(load()(x), first(x))
    sent = pytest.importorskip("ray").cloudpickle.dumps(first)
    (code / "layers.py").unlink()
    assert torch.equal(pickle.loads(sent)(x), first(x))


@pytest.mark.parametrize("package", ["", "zoo/"])
def test_code_in_a_bucket_gives_the_model_and_hash_that_it_gives_on_a_disk(
    tmp_path, bucket, package
):
    files = {f"{package}net.py": FACTORY.replace("layers", "parts.layers")}
    files |= {"parts/layers.py": LAYERS, "zoo/__init__.py": "", "unused.py": "raise KeyError"}
    hashes = set()
    for folder in (Location.of(tmp_path), Location.of(f"{bucket}/lab")):
        for name, text in files.items():
            (folder / name).write(text.encode())
        by_file = load_model(f"{folder}/{package}net.py:build", "random")
        module = f"{package.replace('/', '.')}net:build"
        by_module = load_model(module, "random", folder=str(folder))
        hashes.add((by_file.code_hash, by_module.code_hash))
    assert len(hashes) == 1
    (folder / "parts/layers.py").write(LAYERS.replace("sin", "cos").encode())
    assert load_model(module, "random", folder=str(folder)).code_hash not in hashes.pop()
    with pytest.raises(InputError, match=f"{bucket}/absent.py: no such file"):
        load_model(f"{bucket}/absent.py:build")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("def build():\n    return 1 / 0", r"bad\.py, line 2: ZeroDivisionError"),
        ("def build(:", "SyntaxError"),
        ("def other(): pass", "no attribute 'build'"),
        ("def build(): return 3", "returned a int"),
        ("raise SystemExit(2)", "SystemExit"),
    ],
)
def test_a_factorys_faults_get_one_line(tmp_path, text, words):
    (tmp_path / "bad.py").write_text(textwrap.dedent(text))
    with pytest.raises(InputError, match=words):
        load_model(f"{tmp_path}/bad.py:build")


def test_a_hugging_face_folder_gives_its_own_preprocessing_and_takes_other_weights(tmp_path):
    torch.manual_seed(0)
    saved, tuned, x = (
        randomised(hugging_face_resnet()),
        randomised(hugging_face_resnet(), 1),
        noise(1, 3, 8, 8),
    )
    saved.save_pretrained(tmp_path)
    levels = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    transformers.ViTImageProcessor(**levels, size=12).save_pretrained(tmp_path)
    model = load_model(f"hf/{tmp_path}")
    assert model.preprocessing.settled(resize="stretch") == Preprocessing(
        12, (0.5,) * 3, (0.25,) * 3
    )
    assert torch.allclose(model(x).logits, saved(x).logits, atol=1e-6)
    raw = transformers.AutoModelForImageClassification.from_pretrained(tmp_path)
    assert torch.allclose(
        prepare_images([torch.ones(3, 5, 5)], raw), torch.full((1, 3, 12, 12), 2.0)
    )

    torch.save({"state_dict": tuned.state_dict()}, tmp_path / "tuned.pt")
    assert torch.allclose(
        load_model(f"hf/{tmp_path}", tmp_path / "tuned.pt")(x).logits, tuned(x).logits
    )
    torch.save(dict(list(tuned.state_dict().items())[3:]), tmp_path / "cut.pt")
    with pytest.raises(InputError, match="it lacks resnet"):
        load_model(f"hf/{tmp_path}", tmp_path / "cut.pt")


class Normalise(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.2, 0.4, 0.6]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.5, 0.25, 0.125]).view(3, 1, 1))

    def forward(self, x):
        return (x - self.mean) / self.std


def test_a_models_own_normaliser_is_applied_once(tmp_path):
    torch.manual_seed(0)
    whole = nn.Sequential(Normalise(), randomised(timm.create_model("resnet18", num_classes=4)))
    image = noise(3, 16, 16).sigmoid()
    torch.save(whole.state_dict(), tmp_path / "whole.pt")
    found = []
    for model in (whole, load_model("timm/resnet18", tmp_path / "whole.pt")):
        batch = prepare_images([image], model, image_size=16, resize="stretch")
        assert torch.allclose(model(batch), whole(image[None]), atol=1e-5)
        found.append(lyapunov_exponents(model, batch, boundary=True))
    assert found[0].depth == found[1].depth == 17
    assert torch.allclose(found[0].boundary_distance, found[1].boundary_distance, rtol=1e-3)


def two_layer_head():
    model = narrow_resnet()
    model.fc = nn.Sequential(nn.Linear(96, 9), nn.Tanh(), nn.Linear(9, 8)).requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (narrow_resnet, {}),
        (narrow_resnet, {"at": "logits"}),
        (narrow_resnet, {"at": "layer2"}),
        (narrow_resnet, {"backend": "triton"}),
        (two_layer_head, {}),
        (lambda: narrow_resnet(num_classes=1), {}),
        (lambda: narrow_resnet(num_classes=3), {}),
    ],
)
def test_the_boundary_distance_is_that_of_the_linearised_network(make, options):
    model, batch = make(), noise(2, 3, 8, 8)
    model.preprocessing = Preprocessing(8, (0.1, 0.2, 0.3), (0.5, 0.25, 2.0))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    result = lyapunov_exponents(model.to(device), batch, boundary=True, max_iterations=1, **options)
    mean, std = torch.tensor([model.preprocessing.mean, model.preprocessing.std])[..., None, None]
    model = model.cpu().double()

    def logits(pixels):
        z = model(((pixels - mean) / std)[None])[0]
        return z if len(z) > 1 else torch.cat([0 * z, z])

    for pixels, found in zip((batch * std + mean).double(), result.boundary_distance, strict=True):
        z, slopes = logits(pixels), torch.autograd.functional.jacobian(logits, pixels).flatten(1)
        first, *rivals = z.argsort(descending=True)[:6]
        truth = min((z[first] - z[j]) / (slopes[first] - slopes[j]).norm() for j in rivals)
        assert float(found) == pytest.approx(float(truth), rel=3e-3)
