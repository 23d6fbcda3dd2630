"""Import paths of earlier releases, and where their contents are now."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "flows": {
        "arguments": "cli.arguments",
        "cloud_inspection": "jobs.clouds inspect_cloud=inspect",
        "commands": "cli.commands",
        "demo": "cli.demo",
        "dry_run": "jobs.inspection",
        "inspection": "jobs.images jobs.inspection jobs.models inspect_images=inspect",
        "jobs_file": "jobs.files",
        "kinds": "jobs.inspection",
        "launch": "cli.launch",
        "settings": "jobs.settings",
    },
    "orbitlib": {"store.fingerprints": "fingerprints"},
    "orbitlib.lyapunov": {
        "checkpoints": "models.checkpoints",
        "convolutions": "jacobians.convolutions",
        "frozen": "jacobians.frozen",
        "general": "jacobians.general",
        "lanczos": "jacobians.lanczos",
        "networks": "models.networks",
        "operators": "jacobians.operators",
        "preprocessing": "models.preprocessing",
        "resnets": "models.resnets",
        "sparse": "jacobians.sparse",
    },
    "orbitlib.manifold": {
        "archive": "model.archive",
        "bounds": "theory.bounds",
        "brackets": "theory.brackets",
        "cells": "model.cells",
        "cloud": "fit.training_set Cloud=TrainingSet",
        "confidence": "theory.confidence",
        "decoder": "model.decoder",
        "descent": "fit.polish",
        "dimension": "fit.dimension",
        "distillation": "fit.distillation",
        "encoder": "model.encoder",
        "fields": "model.fields",
        "fitting": "fit.phases",
        "frame": "model.frame",
        "geometry": "theory.geometry",
        "growth": "fit.sketch Effort=StepBudget",
        "integrators": "integrate.flows",
        "lanes": "integrate.simd",
        "marquardt": "fit.levenberg_marquardt passages=recorded_flows",
        "outcome": "fit.phases Outcome=FittedOrbit",
        "progress": "fit.training",
        "projection": "model.projection",
        "runge_kutta": "integrate.runge_kutta Passage=RecordedFlow",
        "saving": "model.saved",
        "settings": "options Settings=FitOptions",
        "shaping": "fit.initialise",
        "unrolling": "fit.unrolling Chart=Unrolling",
    },
}
"""By package, each old module's new homes in it, and `old=new` for names that have changed."""

_PLACES = {
    f"{package}.{old}": [word if "=" in word else f"{package}.{word}" for word in new.split()]
    for package, modules in MOVED.items()
    for old, new in modules.items()
}


class MovedModules:
    """An import hook. An old path gives the very module at the new one, if only the path moved."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _PLACES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        words = _PLACES[module.__name__]
        homes = [import_module(word) for word in words if "=" not in word]
        if len(words) == 1:
            sys.modules[module.__name__] = homes[0]
            return
        names = {k: v for home in homes[::-1] for k, v in vars(home).items() if k[:2] != "__"}
        renamed = (word.split("=") for word in words if "=" in word)
        vars(module).update(names, **{old: names[new] for old, new in renamed})
