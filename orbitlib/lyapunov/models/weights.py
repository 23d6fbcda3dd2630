"""Put a checkpoint's tensors in a model. What they leave ambiguous is refused."""

from __future__ import annotations

import hashlib
import math
import re
import warnings
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.lyapunov.models.checkpoints import Contents, read_checkpoint
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.lyapunov.models.selection import Selection, Tensors, plain_key, select

_COUNTERS = ("total_ops", "total_params", "n_averaged", "num_batches_tracked")
_AUXILIARY = ("aux1", "aux2", "AuxLogits")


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

    def as_recorded(self, own: Preprocessing) -> Preprocessing:
        """With the size, mean and deviation that the training script saved beside its weights."""
        levels, sizes = self.contents.levels, self.contents.sizes
        if levels.keys() == {"mean", "std"} and not own.replaces_normaliser and any(own.mean):
            own = own.overridden(None, levels["mean"], levels["std"])
        sides = {side for size in sizes.values() for side in size}
        if len(sides) > 1:
            shown = (f"{path} = {'×'.join(map(str, size))}" for path, size in sizes.items())
            return replace(own, why_no_size=f"{self.location} records {' and '.join(shown)}")
        return own.overridden(sides.pop(), None, None) if sides - {own.size} else own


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
    _load_exactly(model, {own_keys.get(own, own): tensor for own, tensor in found.items()}, misfit)


def _load_exactly(model: nn.Module, found: Tensors, misfit: str) -> None:
    wanted = model.state_dict()
    found |= {own: tensor for own, tensor in wanted.items() if own.endswith(_COUNTERS)}
    faults = [f"it lacks {own}" for own in wanted if own not in found]
    faults += [f"the model has no {own}" for own in found if own not in wanted]
    faults += [
        f"{own} is {tuple(tensor.shape)}, not {tuple(wanted[own].shape)}"
        for own, tensor in found.items()
        if own in wanted and tensor.shape != wanted[own].shape
    ]
    if faults:
        more = f", and {len(faults) - 1} more tensors differ" if faults[1:] else ""
        raise InputError(f"{misfit}: {faults[0]}{more}. Name its architecture with --model.")
    if bad := [own for own, tensor in found.items() if tensor.isnan().any()]:
        raise InputError(f"{misfit}: {bad[0]} holds NaN. Use a checkpoint from before it diverged.")
    model.load_state_dict(found)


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
