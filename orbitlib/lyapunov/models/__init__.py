"""From a model's name and weights to a network that can be differentiated."""

from orbitlib.lyapunov.models.names import load_model

__all__ = ["load_model"]
