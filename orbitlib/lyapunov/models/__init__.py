"""From a model's name and weights to a network that can be differentiated."""

from orbitlib.lyapunov.models.loading import load_model

__all__ = ["load_model"]
