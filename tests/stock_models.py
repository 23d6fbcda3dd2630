"""Every stock classifier, saved by its library with random weights, and loaded by `load_model`.

    python -m tests.stock_models [PATTERN ...]

Its logits, pooled features and hidden state must be the library's, and the trial before a run must
let it through. Each has five classes, as after fine-tuning, and the smallest input that it takes.
"""

import contextlib
import fnmatch
import functools
import sys
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import timm
import torch
import torchvision
import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

from orbitlib import InputError, load_model
from orbitlib.lyapunov.measure.derivative import require_derivatives
from orbitlib.lyapunov.measure.options import Options
from orbitlib.lyapunov.models.networks import as_network
from tests.networks import noise, relative_gap

CLASSES = 5
MOST_DIFFERENTIATED = 30e6
"""Parameters. The check of a larger model's derivative, in float64, takes most of a minute."""
SMALL = ["test_", "zepto", "atto", "femto", "pico", "nano", "xxs", "tiny", "_ti", "_xs", "small"]
SMALL += ["_s0", "_t0", "_t8", "_s12", "_s18", "_t", "_s"]
REFUSED = {
    "hf/ImageGPTForImageClassification": "takes colour tokens",
    "hf/Siglip2ForImageClassification": "takes patches and their layout",
    "hf/ShieldGemma2ForImageClassification": "takes a prompt",
}
RECURRENT = ["timm/sequencer2d_s"]
"""These ask for their depth."""
NOT_BUILT = {"hf/DinatForImageClassification": "needs natten"}


def names():
    found = torchvision.models.list_models(torchvision.models)
    for family in timm.list_modules():
        members = timm.list_models(module=family)
        small = [name for word in SMALL for name in members if word in name]
        found.append(f"timm/{(small or members)[0]}")
    for kinds in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.values():
        found += [f"hf/{kind}" for kind in ([kinds] if isinstance(kinds, str) else kinds)]
    return [name for name in found if name not in NOT_BUILT]


@contextlib.contextmanager
def without_initial_weights():
    """Drawing them would take most of the time, and all of them are to be replaced."""

    def unchanged(tensor, *_, **__):
        return tensor

    draws = dict.fromkeys(["normal_", "uniform_", "erfinv_"], unchanged)
    with (
        mock.patch.multiple(torch.Tensor, **draws),
        mock.patch.multiple(nn.init, _no_grad_trunc_normal_=unchanged, orthogonal_=unchanged),
    ):
        yield


@functools.lru_cache(16)
def pool(size):
    return noise(size + 4096)


def with_random_weights(model, shares_memory=False):
    """Weights of one shape may be windows on one storage, so that a giant's file is small."""

    @functools.cache
    def scaled(shape, is_scale):
        values = pool(1 << shape.numel().bit_length())[: shape.numel() + 4096]
        return (
            values / shape[1:].numel() ** 0.5 if shape[1:].numel() > 1 else values / 10 + is_scale
        )

    for place, (name, weight) in enumerate(model.named_parameters()):
        window = scaled(weight.shape, "bias" not in name)[place : place + weight.numel()]
        weight.data = (window if shares_memory else window.clone()).view(weight.shape)
    return model.eval().requires_grad_(False)


def watched(model, x, hidden_part, takes_hidden, head):
    """The logits, what `head` takes, and what `hidden_part` takes or gives."""
    seen = {}
    hidden_part.register_forward_hook(
        lambda _, given, made: seen.update(hidden=given[0] if takes_hidden else made)
    )
    head.register_forward_hook(lambda _, given, made: seen.update(features=given[0]))
    logits = model(x)
    hidden = getattr(seen["hidden"], "last_hidden_state", seen["hidden"])
    return (logits[0] if isinstance(logits, dict) else logits), seen["features"], hidden


def of_torchvision(name, folder):
    size = {"inception_v3": 75, "maxvit_t": 224, "vit_h_14": 28}.get(name, 32)
    size = 64 if name.startswith(("alexnet", "squeezenet")) else size
    options = {"image_size": size} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        options = {"transform_input": True}
    model = torchvision.models.get_model(name, num_classes=CLASSES, **options)
    torch.save(with_random_weights(model, shares_memory=True).state_dict(), folder / "model.pth")
    x, parts = noise(2, 3, size, size), dict(model.named_modules())
    pools = {"squeezenet": "classifier.3", "maxvit": "classifier.0"}
    pooling = next((path for start, path in pools.items() if name.startswith(start)), "avgpool")
    last = next(p for p in (pooling, "encoder", "features", "layers", "conv5") if p in parts)
    heads = [part for part in parts.values() if isinstance(part, nn.Linear)] or [model]
    logits, features, hidden = watched(model, x, parts[last], last == pooling, heads[-1])
    features = logits if name.startswith("squeezenet") else features  # it pools its logits
    return load_model(name, folder / "model.pth"), x, (logits, features, hidden)


def of_timm(name, folder):
    architecture = name.removeprefix("timm/")
    config = timm.get_pretrained_cfg(architecture)
    size = config.input_size[-1] if config.fixed_input_size else (config.min_input_size or [64])[-1]
    size = 96 if architecture.startswith("inception") else size
    arguments = {"img_size": (size := 64)} if size > 512 else {}
    model = with_random_weights(timm.create_model(architecture, num_classes=CLASSES, **arguments))
    timm.models._hub.save_for_hf(model, folder, safe_serialization="coat_" not in name)  # tied
    hidden = model.forward_features(x := noise(1 if size > 100 else 2, 3, size, size))
    truth = model.forward_head(hidden), model.forward_head(hidden, pre_logits=True)
    branches = hidden if isinstance(hidden, list) else [hidden]
    truth += (torch.cat([branch.flatten(1) for branch in branches], 1),)
    loaded = load_model(name, next(folder.glob("*model.*")), arguments=arguments)
    from_folder = load_model(f"hf/{folder}").state_dict()
    assert all(torch.equal(t, from_folder[key]) for key, t in model.state_dict().items())
    return loaded, x, truth


def shrunk(config):
    """One layer to a stage, and a small picture."""
    for key, value in config.to_dict().items():
        if isinstance(inner := getattr(config, key, None), transformers.PretrainedConfig):
            shrunk(inner)
        elif key in ("num_hidden_layers", "n_layer", "num_self_attends_per_block"):
            setattr(config, key, 1)
        elif key in ("depths", "num_blocks") and isinstance(value, list | tuple):
            setattr(config, key, [1] * len(value))
        elif key in ("vocab_size", "num_latents", "intermediate_size"):
            setattr(config, key, 64)
        elif key == "image_size" and config.model_type not in ("perceiver", "swin", "donut-swin"):
            config.image_size = 64 if isinstance(value, int) else [64, 64]
    if getattr(config, "stage_names", None) and not hasattr(config, "depths"):
        config.out_features = config.stage_names[1:2]
    return config


def of_transformers(name, folder):
    kind = getattr(transformers, name.removeprefix("hf/"))
    special = {
        "TimmWrapper": {"architecture": "test_resnet"},
        "EfficientNet": {"width_coefficient": 1.0, "depth_coefficient": 0.2, "hidden_dim": 1280},
        "Perceiver": {"d_latents": 32, "num_cross_attention_heads": 1, "image_size": 32},
    }
    options = special.get(kind.__name__.partition("ForImage")[0], {})
    config = kind.config_class(num_labels=CLASSES, **options)
    if name in REFUSED:
        config.save_pretrained(folder)
        return load_model(f"hf/{folder}")
    shrunk(config)
    model = with_random_weights(kind(config))
    model.save_pretrained(folder)
    size = getattr(getattr(config, "vision_config", config), "image_size", 64)
    size = 224 if "Fourier" in name or "ConvProcessing" in name else size  # it is in their code
    x = noise(1, 3, *[size] * 2 if isinstance(size, int) else size)
    if config.model_type == "timm_wrapper":
        hidden = model.timm_model.forward_features(x)
        truth = model(x).logits, model.timm_model.forward_head(hidden, pre_logits=True), hidden
    else:
        bodies = [p for p in model.children() if isinstance(p, transformers.PreTrainedModel)]
        body = bodies[0] if bodies else model.encoder
        heads = [part for part in model.modules() if getattr(part, "out_features", 0) == CLASSES]
        heads += [
            part for path, part in model.named_children() if "Levit" in name and "class" in path
        ]
        truth = watched(model, x, body, False, heads[-1])
    return load_model(f"hf/{folder}"), x, truth


def check(name, folder):
    """Raises unless the model is right. Returns whether its derivative was checked too."""
    make = {"timm": of_timm, "hf": of_transformers}.get(name.partition("/")[0], of_torchvision)
    with without_initial_weights(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        model, x, truth = make(name, folder)
    network = as_network(model, depth=1 if name in RECURRENT else None, example=x, fast=False)
    with torch.no_grad():
        found = network.trajectory(x)
    assert not found.is_multi_label
    for part, wanted in zip(("logits", "features", "output"), truth, strict=True):
        own = getattr(found, part)
        assert own.numel() == wanted.numel(), f"{part}: {own.shape} for {wanted.shape}"
        assert relative_gap(own.flatten(), wanted.flatten()) < 1e-4, part
    if is_small := sum(each.numel() for each in model.parameters()) < MOST_DIFFERENTIATED:
        require_derivatives(network, x, Options())
    return is_small


def main(patterns):
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    wrong = 0
    for name in (n for n in names() if any(fnmatch.fnmatch(n, p) for p in patterns or "*")):
        started = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcome = "right, with its derivative" if check(name, Path(folder)) else "right"
            except Exception as error:
                is_expected = isinstance(error, InputError) and name in REFUSED
                outcome = f"refused: {REFUSED[name]}" if is_expected else f"WRONG: {error!r:.300}"
                wrong += not is_expected
        print(f"{name}\t{time.process_time() - started:.1f} s\t{outcome}", flush=True)
    return wrong


if __name__ == "__main__":
    sys.exit(bool(main(sys.argv[1:])))
