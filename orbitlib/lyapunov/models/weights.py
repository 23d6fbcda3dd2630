"""Put a checkpoint's tensors in a model. What they leave ambiguous is refused."""

from __future__ import annotations

import hashlib
import math
import re
import warnings
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from orbitlib.errors import InputError, first_line
from orbitlib.files.locations import Location
from orbitlib.lyapunov.models.checkpoints import Contents, read_checkpoint
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.lyapunov.models.saved_settings import as_saved
from orbitlib.lyapunov.models.selection import Selection, Tensors, plain_key, select

_COUNTERS = ("total_ops", "total_params", "n_averaged", "num_batches_tracked")
_AUXILIARY = ("aux1", "aux2", "AuxLogits")


class Misfit(InputError):
    """The tensors that a file lacks, has over, or has in other `shapes` than the model's."""

    def __init__(
        self, start: str, lacking: list[str], extra: Tensors, shapes: dict[str, Any]
    ) -> None:
        faults = [f"it lacks {name}" for name in lacking]
        faults += [f"the model has no {name}" for name in extra]
        faults += [f"{name} is {saved}, not {own}" for name, (saved, own) in shapes.items()]
        more = f", and {len(faults) - 1} more tensors differ" if faults[1:] else ""
        self.fault = f"{start}: {faults[0]}{more}"
        self.lacking, self.extra, self.shapes = lacking, extra, shapes
        super().__init__(f"{self.fault}. Name its architecture with --model.")

    def __reduce__(self) -> Any:
        return InputError, self.args


@dataclass(frozen=True)
class WeightsFile:
    """A file that was read for the model called `model_name`. `key` chooses among its networks."""

    location: Location
    model_name: str
    key: str | None
    contents: Contents
    sha256: str

    @classmethod
    def read(cls, file: Location, model_name: str, key: str | None = None) -> WeightsFile:
        if not file.exists() or file.is_folder():
            raise InputError(f"{file}: no such weights file.")
        raw = file.read()
        contents = read_checkpoint(raw, str(file))
        return cls(file, model_name, key, contents, hashlib.sha256(raw).hexdigest())

    @property
    def misfit(self) -> str:
        """How a refusal begins."""
        return f"{self.location} does not fit {self.model_name}"

    def as_saved(self, own: Preprocessing) -> Preprocessing:
        return as_saved(own, self.contents.settings, str(self.location))


def load_weights(
    model: Any, file: WeightsFile, head: Tensors | None = None, *, may_adapt: bool
) -> None:
    """Fill the model from the file, or only its classifier if the file holds just that `head`.

    A library's model `may_adapt` to the file's number of classes and of colours. All else must
    match exactly.
    """
    tensors, key, misfit = file.contents.tensors, file.key, file.misfit
    if head:
        paths = tuple({f"{name.rpartition('.')[0]}." for name in head})
        body = {k: t for k, t in model.state_dict().items() if not k.startswith(paths)}
        tensors, key, model.saved_head = body | head, None, tuple(head)
    is_stock = type(model).__module__.startswith(("torchvision.", "timm."))
    unused = _AUXILIARY if is_stock else ()  # these heads run only in training
    for part in (part for part in unused if hasattr(model, part)):
        setattr(model, part, None)
    own_keys = {plain_key(own): own for own in model.state_dict()}
    selection = select(own_keys, tensors, misfit, key)
    found = {
        k: t
        for k, t in selection.tensors.items()
        if k in own_keys or not (k.endswith(_COUNTERS) or k.partition(".")[0] in unused)
    }
    if "fc.weight" in own_keys and "linear.weight" in found and "linear.weight" not in own_keys:
        names = {"linear.": "fc.", "shortcut.": "downsample."}  # as CIFAR scripts name them
        found = {re.sub("|".join(names), lambda m: names[m[0]], k): t for k, t in found.items()}
    adopt_normaliser(model, selection, found)
    if may_adapt:
        _fit_stem(model, found, misfit)
        _fit_head(model, found, misfit)
    noted = {plain_key(path): each for path, each in file.contents.versions.items()}
    versions = {
        path: noted[inside]
        for path, _ in model.named_modules()
        if (inside := plain_key(f"{selection.prefix}{path}." if path else selection.prefix))
        in noted
    }
    found = {own_keys.get(own, own): tensor for own, tensor in found.items()}
    _load_exactly(model, found, versions, misfit)


def _load_exactly(model: nn.Module, found: Tensors, versions: dict[str, Any], misfit: str) -> None:
    """By torch's own loader, through which each module reads what its older versions saved."""
    wanted: Any = model.state_dict()
    state: Any = OrderedDict(found | {k: t for k, t in wanted.items() if k.endswith(_COUNTERS)})
    lacking, extra = [k for k in wanted if k not in state], [k for k in state if k not in wanted]
    shapes = {
        name: (tuple(tensor.shape), tuple(wanted[name].shape))
        for name, tensor in found.items()
        if name in wanted and tensor.shape != wanted[name].shape
    }
    # A file that notes no versions has the present ones if it has the present names.
    state._metadata = ({} if lacking else getattr(wanted, "_metadata", {})) | versions
    try:
        (lacking, extra), shapes = model.load_state_dict(state, strict=False), {}
    except (RuntimeError, ValueError, KeyError) as error:
        if not (lacking or extra or shapes):
            raise InputError(f"{misfit}: {first_line(error)}") from None
    if lacking or extra or shapes:
        raise Misfit(misfit, lacking, {name: state.get(name) for name in extra}, shapes)


def classes_of_heads(model: Any, tensors: Tensors) -> int | None:
    """The file's number of classes, if that changes more of the model than its last linear layer:
    a convolution, a second head for distillation, or a head that the model lacks."""

    def lengths(name: str) -> list[int]:
        return [
            len(t) for k, t in tensors.items() if f".{k}".endswith(f".{name}.weight") and t.ndim
        ]

    classes = getattr(model, "num_classes", None)
    if classes == 0:
        return next(iter(lengths(model.pretrained_cfg.get("classifier"))), None)
    changed = {
        part: length
        for name, part in model.named_modules()
        if isinstance(part, nn.Linear | nn.Conv2d) and len(part.weight) == classes
        for length in lengths(name)
        if length != classes
    }
    is_plain = len(changed) == 1 and isinstance(next(iter(changed)), nn.Linear)
    return None if is_plain else next(iter(changed.values()), None)


def size_of_positions(model: nn.Module, tensors: Tensors, size: int) -> int | None:
    """The size that the file's position embeddings are for, if the model's, for `size`, differ."""
    for name, own in model.state_dict().items():
        if own.ndim != 3 or not re.search("pos(ition)?_embed", name):
            continue
        for saved in (t for k, t in tensors.items() if k.endswith(name) and t.ndim == 3):
            # Each has a square of patches, and the same few class tokens.
            (count, side), (other, wanted) = (
                (t.shape[1], math.isqrt(t.shape[1])) for t in (own, saved)
            )
            if side != wanted and count - side**2 == other - wanted**2:
                return size // side * wanted
    return None


def adopt_normaliser(model: Any, selection: Selection, found: Tensors) -> None:
    """Take the mean and deviation of a layer before the network: `Sequential(Normalize, net)`."""
    own, around = model.state_dict(), selection.prefix.removesuffix(".").rpartition(".")[0]
    spare = {k: t for k, t in selection.beside.items() if k.startswith(around)}
    spare |= {k: t for k, t in found.items() if k not in own}
    for name, mean in spare.items():
        std = spare.get(other := f"{name.removesuffix('mean')}std")
        if name.endswith("mean") and std is not None and std.numel() == mean.numel() in (1, 3):
            top = 255 if mean.max() > 2 else 1  # some normalise levels from 0 to 255
            values = (tuple((t.double().flatten().expand(3) / top).tolist()) for t in (mean, std))
            taken = Preprocessing.of(model).overridden(None, *values)
            model.preprocessing = replace(taken, replaces_normaliser=True)
            found.pop(name, None)
            found.pop(other, None)
            return
    if re.search(r"(^|\.)[1-9]\.$", selection.prefix):
        why = "The checkpoint's network follows a layer that saved nothing, as a normaliser may"
        model.preprocessing = replace(Preprocessing.of(model), why_no_normalisation=why)


def _fit_stem(model: Any, tensors: Tensors, misfit: str) -> None:
    """Give a ResNet's first convolution the file's single colour, or its bias."""
    stem, weight = getattr(model, "conv1", None), tensors.get("conv1.weight")
    if not (isinstance(stem, nn.Conv2d) and hasattr(model, "maxpool")) or weight is None:
        return
    if weight.ndim == 4 and weight.shape[2:] != stem.kernel_size:
        raise _unrecorded(misfit, f"the stride of its {weight.shape[2]}×{weight.shape[3]} stem")
    colours, has_bias = 1 if weight.shape[1:2] == (1,) else 3, "conv1.bias" in tensors
    if colours == 1 or has_bias:
        model.preprocessing = Preprocessing.of(model).for_channels(colours)
        geometry = (colours, stem.out_channels, stem.kernel_size, stem.stride, stem.padding)
        model.conv1 = nn.utils.skip_init(nn.Conv2d, *geometry, bias=has_bias)


def _fit_head(model: Any, tensors: Tensors, misfit: str) -> None:
    """Give the model the file's classifier, or none: never one with its initial random weights."""
    linear = [(name, part) for name, part in model.named_modules() if isinstance(part, nn.Linear)]
    if not linear:
        return
    name, head = linear[-1]
    if head.out_features != getattr(model, "num_classes", head.out_features):
        return  # the classifier is a convolution, or there is none
    saved = {key: tensors.pop(key) for key in list(tensors) if key.startswith(f"{name}.")}
    layers = {key.rpartition(".")[0] for key in saved}
    # One linear layer is the classifier, also in a sequence or after the usual dropout.
    if layers not in (set(), {name}, {f"{name}.0"}, {f"{name}.1"}):
        raise _unrecorded(
            misfit, f"the activations in its classifier ({', '.join(sorted(layers))})"
        )
    state = {f"{name}.{key.rpartition('.')[2]}": tensor for key, tensor in saved.items()}
    tensors.update(state)
    if (weight := state.get(f"{name}.weight")) is not None:
        shape = (head.in_features, len(weight))
        model.set_submodule(name, nn.utils.skip_init(nn.Linear, *shape, f"{name}.bias" in state))
    elif not state:
        model.set_submodule(name, nn.Identity())
        model.headless = True
        warnings.warn(
            "The weights hold no classifier, so predicted and margin are null.", stacklevel=6
        )


def _unrecorded(misfit: str, what: str) -> InputError:
    return InputError(
        f"{misfit}: a checkpoint does not record {what}. Build the network as you trained it, and "
        'give --model net.py:build; "Another stem or classifier" in docs/models.md has an example.'
    )
