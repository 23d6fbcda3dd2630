"""Image classifiers and backbones of the transformers library, as `hf/NAME`."""

from __future__ import annotations

import contextlib
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import nn

from orbitlib.errors import InputError, OrbitError, first_line
from orbitlib.lyapunov.jacobians.taps import backbone_of
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.lyapunov.models.recipes import cached_first
from orbitlib.lyapunov.models.selection import head_alone, plain_key, select
from orbitlib.lyapunov.models.weights import WeightsFile, adopt_normaliser, size_of_positions

_NEVER_READ = re.compile(r"(^|\.)(pooler\.dense\.|mask_token|position_ids|relative_position_index)")
"""What pretraining leaves in a file, and a classifier does not read."""


def load_hugging_face(name: str, file: WeightsFile | None, is_random: bool) -> Any:
    """The model of a repository or a folder, with its own weights unless others are given."""
    try:
        import transformers
    except ImportError:
        raise InputError(f"hf/{name} needs transformers: pip install 'orbitlib[hf]'.") from None
    with _quiet(transformers.logging):
        config = _from_hub(name, transformers.AutoConfig.from_pretrained)
        automatic: Any = transformers.AutoModelForImageClassification
        if is_backbone := type(config) not in automatic._model_mapping:
            automatic = transformers.AutoModel
        _require_images(automatic._model_mapping.get(type(config), None), name, config.model_type)
        if Path(name, "adapter_config.json").exists():
            raise InputError(
                f"hf/{name} holds a LoRA or other adapter. Merge it, as PEFT's merge_and_unload() "
                "does, and save the result in a folder of its own."
            )
        if is_random:
            model = automatic.from_config(config)
            model.headless = is_backbone
            return model.float()
        if file is None:
            model, report = _from_hub(name, automatic.from_pretrained, output_loading_info=True)
        else:
            model, report = _from_file(automatic, config, file)
        _require_fit(model, report, file, name, is_backbone)
        model.config.name_or_path = name
        preprocessing = Preprocessing.of(model)
    if is_backbone or report["missing_keys"] or report["mismatched_keys"]:
        # A backbone without a pooler of its own is pooled as its classifier would pool it.
        model.classifier, backbone = nn.Identity(), backbone_of(model)
        model = model if getattr(backbone, "pooler", True) is None else backbone
        model.headless = True
        warnings.warn(
            f"hf/{name} has no classifier, so predicted and margin are null.", stacklevel=3
        )
    model.preprocessing = preprocessing
    return model.float()


def _require_images(kind: Any, name: str, model_type: str) -> None:
    kind = kind[0] if isinstance(kind, tuple) else kind
    inputs = set(inspect.signature(kind.forward).parameters) if kind else set()
    if not inputs & {"pixel_values", "inputs"} or inputs & {"input_ids", "spatial_shapes"}:
        raise InputError(
            f"hf/{name} is a {model_type} model, which does not take an image's pixels alone. "
            "Give --model a factory that wraps it in a module that does."
        )


def _require_fit(
    model: Any, report: dict[str, Any], file: WeightsFile | None, name: str, is_backbone: bool
) -> None:
    """transformers fills whatever a file lacks with random numbers, and drops what it has over."""
    unfilled = sorted([*report["missing_keys"], *(k[0] for k in report["mismatched_keys"])])
    unused = sorted(k for k in report["unexpected_keys"] if not _NEVER_READ.search(k))
    if (unfilled or is_backbone) and file is None:  # a pretrained backbone comes with its own heads
        parts = {child for m in (model, model.base_model) for child, _ in m.named_children()}
        unused = [k for k in unused if k.partition(".")[0] in parts]
    faults = [f"it lacks {k}" for k in unfilled if not k.startswith("classifier")]
    faults += [f"the model has no {k}" for k in unused]
    if faults:
        misfit = file.misfit if file else f"Its weights file does not fit hf/{name}"
        remedy = "Merge its LoRA factors" if "lora" in faults[0].lower() else None
        raise InputError(
            f"{misfit}: {faults[0]}. {remedy or 'Name its architecture with --model'}."
        )


def _from_file(automatic: Any, config: Any, file: WeightsFile) -> tuple[Any, dict[str, Any]]:
    """The model with the file's tensors, and transformers' report of loading them."""
    tensors, key = file.contents.tensors, file.key
    blank, name = automatic.from_config(config), config.name_or_path
    if head := head_alone(blank, tensors):
        own = _from_hub(name, automatic.from_pretrained, output_loading_info=True)
        if any(not k.startswith("classifier") for k in own[1]["missing_keys"]):
            return own
        body = {k: t for k, t in own[0].state_dict().items() if not k.startswith("classifier")}
        tensors, key = body | head, None
    selection = select(list(map(plain_key, blank.state_dict())), tensors, file.misfit, key)
    found = dict(selection.tensors)
    adopt_normaliser(blank, selection, found)
    heads = [t for k, t in found.items() if k.startswith("classifier") and t.ndim == 2]
    config.num_labels = len(heads[-1]) if heads else config.num_labels
    stated = getattr(config, "image_size", None)
    if size := isinstance(stated, int) and size_of_positions(blank, found, stated):
        config.image_size = size
    # Its own loader knows the names that its older versions saved.
    model, report = type(blank).from_pretrained(
        None,
        config=config,
        state_dict=found,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    blank.config.name_or_path = name
    model.preprocessing = Preprocessing.of(blank).overridden(size or None, None, None)
    model.saved_head = tuple(head or ())
    return model, report


def _from_hub(name: str, load: Callable[..., Any], **options: Any) -> Any:
    try:
        return cached_first(load, name, trust_remote_code=False, **options)
    except Exception as error:  # the hub's client and transformers have many kinds of error
        raise OrbitError(
            f"hf/{name} could not be loaded ({first_line(error)}). Check the name, or give hf/ and "
            "a folder."
        ) from None


@contextlib.contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
