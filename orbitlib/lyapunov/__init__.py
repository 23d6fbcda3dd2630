"""Networks as dynamical systems. Importing the package alone does not load torch."""

METHOD_VERSION = 3
"""Raised by every change that moves an image's numbers or adds to those that every row has, so that
stored rows are not reused."""

DEFAULT_TOLERANCE = 3e-3
