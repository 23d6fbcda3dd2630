"""Networks as dynamical systems. Importing the package alone does not load torch."""

METHOD_VERSION = 2
"""Raised by every change that moves an image's numbers, so that stored ones are not reused."""

DEFAULT_TOLERANCE = 3e-3
