"""Image classifiers of the transformers library, as `hf/NAME`."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from orbitlib.errors import InputError, OrbitError
from orbitlib.lyapunov.models.loading import Tensors, plain_key, tensors_for
from orbitlib.lyapunov.models.preprocessing import cached_first


def build_hugging_face(name: str, tensors: Tensors | None, key: str | None, misfit: str) -> Any:
    """The model of a repository or a folder, with its own weights unless others are given."""
    try:
        import transformers
    except ImportError:
        raise InputError(f"hf/{name} needs transformers: pip install 'orbitlib[hf]'.") from None
    automatic: Any = transformers.AutoModelForImageClassification
    with _quiet(transformers.logging):
        config = _fetched(name, transformers.AutoConfig.from_pretrained)
        if type(config) not in automatic._model_mapping:
            raise InputError(f"hf/{name} is a {config.model_type} model, and no image classifier.")
        if tensors is None:
            model, report = _fetched(name, automatic.from_pretrained, output_loading_info=True)
        else:
            blank = automatic.from_config(config)
            found = tensors_for(list(map(plain_key, blank.state_dict())), tensors, misfit, key)
            heads = [t for k, t in found.items() if k.startswith("classifier") and t.ndim == 2]
            config.num_labels = len(heads[-1]) if heads else config.num_labels
            # Its own loader knows the names that its older versions saved.
            model, report = type(blank).from_pretrained(
                None,
                config=config,
                state_dict=found,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
    # transformers fills whatever a file lacks with random numbers.
    unfilled = sorted([*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])])
    if lacking := [key for key in unfilled if not key.startswith("classifier")]:
        raise InputError(f"{misfit}: it lacks {lacking[0]}. Name its architecture with --model.")
    if unfilled:
        model = model.base_model
        model.headless = True
        warnings.warn(
            f"hf/{name} has no classifier, so predicted and margin are null.", stacklevel=3
        )
    model.config.name_or_path = name
    return model.float()


def _fetched(name: str, load: Callable[..., Any], **options: Any) -> Any:
    try:
        return cached_first(load, name, trust_remote_code=False, **options)
    except Exception as error:  # the hub's client and transformers have many kinds of error
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise OrbitError(
            f"hf/{name} could not be loaded ({cause}). Check the name, or give hf/ and a folder."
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
