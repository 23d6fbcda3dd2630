"""A model or a transform from the user's own code: `FILE.py:NAME` or `MODULE:NAME`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from orbitlib.errors import InputError, described, is_own, own_place
from orbitlib.files.locations import Location
from orbitlib.files.scratch import scratch_folder
from orbitlib.lyapunov.jacobians.modes import set_evaluating
from orbitlib.lyapunov.models import recipes
from orbitlib.lyapunov.models.selection import head_alone
from orbitlib.lyapunov.models.weights import WeightsFile, load_weights
from orbitlib.settings import fingerprint

_LIBRARIES = {"torch", "torchvision", "timm", "transformers", "orbitlib", "tasks", "flows"}


def load_factory(
    name: str,
    file: WeightsFile | None,
    is_random: bool,
    arguments: Mapping[str, Any],
    folder: str | None,
) -> tuple[Any, str]:
    """The factory's model, and a hash of its arguments and its code."""

    def build(*seeds: int) -> tuple[list[Any], list[tuple[str, str]]]:
        return _with_own_code(name, folder, lambda f: [_seeded(f, arguments, n) for n in seeds])

    (model, *others), code = build(0) if file or is_random else build(0, 1)
    if not isinstance(model, nn.Module):
        raise InputError(f"{name} returned a {type(model).__name__}, not a torch.nn.Module.")
    head = head_alone(model, file.contents.tensors) if file else None
    # Weights that no file replaces must be the same under another seed.
    for other in build(1)[0] if head else others:
        for (key, first), second in zip(model.named_parameters(), other.parameters(), strict=True):
            if key not in (head or ()) and not torch.equal(first, second):
                raise InputError(
                    f"{name} draws random weights, such as {key}. Give a checkpoint with --weights "
                    "FILE, or pass --weights random to measure those of seed 0."
                )
    if file:
        load_weights(model, file, head, may_adapt=False)
    # torch refuses to pickle a weight that is computed, as under weight_norm, so it is fixed now.
    set_evaluating(model)
    parts: list[Any] = list(filter(parametrize.is_parametrized, model.modules()))
    for part in parts:
        for weight in list(part.parametrizations):
            parametrize.remove_parametrizations(part, weight)
    return model, fingerprint(name.rpartition(":")[2], dict(arguments), code)


def own_recipe(name: str, folder: str | None) -> recipes.Recipe:
    """`name` is a transform, or a function or class that makes one from no arguments."""

    def transform(found: Any) -> Any:
        if inspect.isfunction(found):
            parameters = inspect.signature(found).parameters.values()
            return found if any(p.default is p.empty for p in parameters) else found()
        return found() if inspect.isclass(found) else found

    made, code = _with_own_code(name, folder, transform)
    source = fingerprint(code)
    return recipes.of_user(f"{name} (code {source[:8]})", made, source)


def _with_own_code(
    name: str, folder: str | None, make: Callable[[Any], Any]
) -> tuple[Any, list[tuple[str, str]]]:
    """`make` applied to the named object, and the source of the user's modules that it imported.

    Those modules are forgotten afterwards. So the next call sees an edit, and pickling the result
    for a worker takes its classes along instead of their names.
    """
    source, _, attribute = name.rpartition(":")
    file = Location.of(source) if source.endswith(".py") or "://" in source else None
    if file and not file.info().is_file:
        raise InputError(f"{file}: no such file. Give FILE.py:NAME.")
    root, module = _import_root(file) if file else (Location.of(folder or Path.cwd()), source)
    with (
        _importable(root) as local,
        _own_modules(local, module.partition(".")[0], file) as imported,
    ):
        try:
            code = _run_file(file, module, local) if file else importlib.import_module(module)
            made = make(functools.reduce(getattr, attribute.split("."), code))
        except (Exception, SystemExit) as error:
            raise InputError(f"{name} failed{own_place(error)}: {described(error)}") from error
    return made, sorted(imported.items())


def _seeded(factory: Any, arguments: Mapping[str, Any], seed: int) -> Any:
    torch.default_generator.manual_seed(seed)
    return factory(**arguments)


def _import_root(file: Location) -> tuple[Location, str]:
    """The folder that a file is imported from, which is above its packages, and its name there."""
    root, name = file.parent, Path(file.name).stem
    while root != root.bucket and (root / "__init__.py").exists():
        root, name = root.parent, f"{root.name}.{name}"
    return root, name


def _run_file(file: Location, name: str, root: Path) -> ModuleType:
    """`root` is the folder on this machine that the file is imported from."""
    if "." in name and name.partition(".")[0] not in _LIBRARIES:
        return importlib.import_module(name)
    path = Path(file.path) if file.is_local else root / file.name
    if not file.is_local:
        path.write_bytes(file.read())
    spec = importlib.util.spec_from_file_location(f"_own_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class _Fetcher:
    """Copies each module that Python is about to look for out of a bucket, and leaves the finding
    to Python. The folder cannot be copied whole, since it may hold the images too."""

    def __init__(self, remote: Location, local: Path) -> None:
        self._remote, self._local, self._is_busy = remote, local, False

    def find_spec(self, name: str, *_: object) -> None:
        place = name.replace(".", "/")
        if self._is_busy or not (self._local / place).parent.is_dir():
            return
        self._is_busy = True  # the storage's client may import too
        try:
            if (self._remote / place).is_folder():
                (self._local / place).mkdir(exist_ok=True)
            for file in (f"{place}.py", f"{place}/__init__.py"):
                if (self._local / file).parent.is_dir() and (self._remote / file).exists():
                    (self._local / file).write_bytes((self._remote / file).read())
            importlib.invalidate_caches()
        finally:
            self._is_busy = False


@contextlib.contextmanager
def _importable(root: Location) -> Iterator[Path]:
    """The folder itself, or one on this machine that stands for it."""
    if root.is_local:
        yield Path(root.path)
        return
    with scratch_folder() as folder:
        sys.meta_path.insert(0, fetcher := _Fetcher(root, Path(folder)))
        try:
            yield Path(folder)
        finally:
            sys.meta_path.remove(fetcher)


@contextlib.contextmanager
def _own_modules(root: Path, package: str, file: Location | None) -> Iterator[dict[str, str]]:
    """Import from `root`, and give the text of the user's own modules once the block has ended."""

    def is_of_package(name: str) -> bool:
        return name.partition(".")[0] == package and package not in _LIBRARIES and not file

    hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if is_of_package(name)}
    before, texts, writes_bytecode = set(sys.modules), dict[str, str](), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # cached bytecode misses an edit within the same second
    sys.path.insert(0, str(root))
    importlib.invalidate_caches()
    try:
        yield texts
    finally:
        sys.path.remove(str(root))
        sys.dont_write_bytecode = writes_bytecode
        for name in sorted(set(sys.modules) - before, reverse=True):
            known = vars(sys.modules[name]) if isinstance(sys.modules[name], ModuleType) else {}
            source = known.get("__file__") or next(iter(known.get("__path__") or ()), "")
            is_library = name.partition(".")[0] in _LIBRARIES
            if is_of_package(name) or (is_own(source) and not is_library):
                del sys.modules[name]
                if source.endswith(".py"):
                    texts[name] = Path(source).read_bytes().hex()
        sys.modules.update(hidden)
