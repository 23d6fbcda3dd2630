"""A model's input, against its own library's."""

import hashlib
import re
import warnings
from argparse import Namespace

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torchvision import transforms

from orbitlib import InputError, load_model, prepare_images, read_image
from orbitlib.lyapunov.models.factories import own_recipe
from orbitlib.lyapunov.models.preprocessing import Preprocessing

PICTURES = [
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*sides, 3), np.uint8))
    for sides in ((61, 97), (130, 45))
]
IMAGES = [transforms.functional.to_tensor(picture) for picture in PICTURES]


def by_processor(processor):
    return lambda picture: processor(picture, return_tensors="pt").pixel_values[0]


def by_library(name, model):
    if name.startswith("hf/"):
        return by_processor(transformers.AutoImageProcessor.from_pretrained(name[3:]))
    if name.startswith("timm/"):
        return timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return torchvision.models.get_model_weights(name).IMAGENET1K_V1.transforms()


def assert_inputs(found, transform, pictures=PICTURES):
    torch.testing.assert_close(found, torch.stack(list(map(transform, pictures))))


@pytest.mark.parametrize(
    "name",
    ["resnet18", "timm/resnet18.a1_in1k", "hf/microsoft/resnet-50", "hf/facebook/dinov2-small"],
)
def test_photographs_become_the_librarys_own_inputs(shared_data, name):
    files = sorted(shared_data.glob("caltech101/*/*.jpg"))[::64]
    model, pictures = load_model(name, "random"), [Image.open(f).convert("RGB") for f in files]
    assert_inputs(prepare_images(map(read_image, files), model), by_library(name, model), pictures)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": 32}),  # BGR, from 0 to 1
        ("EfficientNet", {"size": 32, "include_top": True}),  # it divides twice
        ("ViT", {"size": {"height": 16, "width": 24}, "do_rescale": False}),
    ],
)
def test_a_processors_colours_are_kept_also_when_stretching(tmp_path, kind, options):
    transformers.ResNetConfig(hidden_sizes=[8], depths=[1]).save_pretrained(tmp_path)
    processor = getattr(transformers, f"{kind}ImageProcessor")(**options)
    processor.save_pretrained(tmp_path)
    model = load_model(f"hf/{tmp_path}", "random")
    assert_inputs(prepare_images(IMAGES, model), by_processor(processor))
    orange = Image.new("RGB", (40, 30), (230, 120, 20))
    image = transforms.functional.to_tensor(orange)
    for options in ({"resize": "stretch"}, {"image_size": 48}):
        found = prepare_images([image], model, **options)[0, :, 0, 0]
        assert found == pytest.approx(by_processor(processor)(orange)[:, 0, 0], rel=2e-3, abs=1e-4)


def test_another_size_or_normalisation_keeps_the_rest_of_the_recipe():
    model = load_model("squeezenet1_1", "random")
    steps = [transforms.Resize(32), transforms.CenterCrop(28), transforms.ToTensor()]
    found = prepare_images(IMAGES, model, image_size=28, mean=[0.5] * 3, std=[2] * 3)
    assert_inputs(found, transforms.Compose([*steps, transforms.Normalize(0.5, 2)]))
    with pytest.raises(InputError, match="too thin"):
        prepare_images([torch.ones(3, 1, 600)], model)
    with pytest.raises(InputError, match="of type ndarray"):
        prepare_images([torch.ones(3, 9, 9).numpy()], model)


@pytest.mark.parametrize(
    ("beside", "size"),
    [
        ({"args": Namespace(img_size=None, input_size=[3, 96, 96])}, 96),
        ({"hyper_parameters": {"data": {"image_size": 64}}}, 64),
        ({"args": Namespace(train_crop_size=176, val_crop_size=128, val_resize_size=140)}, 128),
        ({"img_size": 64, "crop_size": 56}, None),
    ],
)
def test_a_checkpoints_own_size_is_taken_or_asked_for(tmp_path, beside, size):
    state = timm.create_model("test_resnet").state_dict()
    torch.save({"state_dict": state, **beside}, tmp_path / "a.pt")
    model = load_model("timm/test_resnet", tmp_path / "a.pt")
    if size is None:
        with pytest.raises(InputError, match=r"img_size = 64 and crop_size = 56.*--image-size"):
            prepare_images(IMAGES, model)
    assert prepare_images(IMAGES, model, image_size=None if size else 56).shape[-1] == (size or 56)


def cropping(shorter, size, interpolation, mean, std):
    resize = transforms.Resize(shorter, transforms.InterpolationMode(interpolation))
    steps = [transforms.CenterCrop(size), transforms.ToTensor(), transforms.Normalize(mean, std)]
    return transforms.Compose([resize, *steps])


def small_model(library, folder):
    """Its name, and its weights."""
    if library == "hf":
        config = transformers.ResNetConfig(hidden_sizes=[8], depths=[1])
        config.save_pretrained(folder)
        transformers.ViTImageProcessor(size=24).save_pretrained(folder)
    names = {"hf": f"hf/{folder}", "timm": "timm/test_resnet", "torchvision": "squeezenet1_1"}
    return names[library], load_model(names[library], "random").state_dict()


@pytest.mark.parametrize("library", ["torchvision", "timm", "hf"])
def test_a_checkpoints_resize_crop_share_and_interpolation_are_taken(tmp_path, library):
    name, state = small_model(library, tmp_path)
    reference_script = Namespace(val_resize_size=232, val_crop_size=224, interpolation="bilinear")
    timm_script = Namespace(img_size=40, crop_pct=0.9, interpolation="nearest", mean=None)
    by_phase = {
        "train": {"crop_size": 32, "interpolation": "bilinear"},
        "val": {"resize": 50, "crop_size": 48, "interpolation": "bicubic"},
    }
    for saved, *recipe in (
        (reference_script, 232, 224, "bilinear"),
        (timm_script, 44, 40, "nearest"),
        (by_phase, 50, 48, "bicubic"),
    ):
        torch.save({"model": state, "args": saved}, tmp_path / "a.pt")
        own = (model := load_model(name, tmp_path / "a.pt")).preprocessing
        assert_inputs(prepare_images(IMAGES, model), cropping(*recipe, own.mean, own.std))


def test_an_assumed_recipe_is_told_with_the_way_to_change_it(tmp_path):
    torch.save(torchvision.models.mobilenet_v2().state_dict(), file := tmp_path / "a.pt")
    weights = torchvision.models.MobileNet_V2_Weights
    with pytest.warns(UserWarning, match="IMAGENET1K_V1 is assumed") as caught:
        found = prepare_images(IMAGES, load_model("mobilenet_v2", file))
    assert_inputs(found, weights.IMAGENET1K_V1.transforms())
    name = re.search(r"--model ([\w.]+)", str(caught[-1].message))[1]
    with warnings.catch_warnings(action="error"):
        found = prepare_images(IMAGES, load_model(name, file))
    assert_inputs(found, weights.IMAGENET1K_V2.transforms())


@pytest.mark.parametrize("library", ["torchvision", "timm", "hf", None])
def test_ten_bits_in_a_16_bit_file_keep_their_levels(tmp_path, library):
    """The recipe is linear, so the truth is the library's input at full contrast, scaled down."""
    model = library and load_model(small_model(library, tmp_path)[0], "random")
    ramp = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    Image.fromarray(ramp).save(tmp_path / "8.png")
    Image.fromarray(4 * ramp.astype(np.uint16)).save(tmp_path / "10.png")
    images = [read_image(tmp_path / name) for name in ("8.png", "10.png")]
    bright, dim = prepare_images(images, model, mean=[0] * 3, std=[1] * 3)
    assert (dim * 65535 / 4 - bright * 255).abs().max() < 1
    with pytest.raises(InputError, match="5 levels of its deep greys"):
        prepare_images(images, transform=cropping(8, 8, "bilinear", 0, 1))


def test_one_of_torchvisions_own_files_brings_its_own_recipe(tmp_path, monkeypatch):
    torch.save(torchvision.models.mobilenet_v2().state_dict(), file := tmp_path / "a.pt")
    second = torchvision.models.MobileNet_V2_Weights.IMAGENET1K_V2
    start = hashlib.sha256(file.read_bytes()).hexdigest()[:8]
    monkeypatch.setattr(second.value, "url", f"mobilenet_v2-{start}.pth")
    assert_inputs(prepare_images(IMAGES, load_model("mobilenet_v2", file)), second.transforms())


OWN = """
from torchvision.transforms import *
val = Compose([Resize((10, 14)), Grayscale(), ToTensor(), Normalize(0.5, 0.25)])
def function(picture): return val(picture)
def maker(): return val
def standardised(picture): return (x := val(picture)) - x.mean()
flipped = Compose([RandomHorizontalFlip(), val])
uncropped = Compose([Resize(8), ToTensor()])
unfinished = Resize((8, 8))
"""


def test_the_users_transform_is_run_measured_and_checked(tmp_path):
    (file := tmp_path / "data.py").write_text(OWN)
    exec(OWN, scope := {})
    for name in ("val", "function", "maker"):
        own = Preprocessing().settled(own=own_recipe(f"{file}:{name}", None))
        assert_inputs(torch.stack(list(map(own, IMAGES))), scope["val"])
        assert (own.mean, own.std) == ((0.5,), (0.25,))
    assert not own_recipe(f"{file}:standardised", None).is_linear
    faults = {"flipped": "is random", "uncropped": "different sizes", "unfinished": "float tensor"}
    for name, words in faults.items():
        with pytest.raises(InputError, match=words):
            own_recipe(f"{file}:{name}", None)
    file.write_text(OWN.replace("Grayscale(),", "Grayscale(), CenterCrop((10, 14)),"))
    assert Preprocessing.by(own_recipe(f"{file}:maker", None)).identity != own.identity
