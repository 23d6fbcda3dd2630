"""Fields and clouds whose answers are known."""

import numpy as np
import torch

from orbitlib.manifold.orbit.model.decoder import Decoder
from orbitlib.manifold.orbit.model.fields import Field


def noise(*shape, seed=0):
    return torch.as_tensor(np.random.default_rng(seed).normal(size=shape))


def random_field(family, size, seed=0, units=6):
    field = Field.along(family, torch.zeros(size).double(), noise(units, size + 1))
    for index, parameter in enumerate(field.parameters()):
        if parameter.requires_grad:
            parameter.data = noise(*parameter.shape, seed=[seed, index]) / parameter.shape[1] ** 0.5
    field.constrain(stable=False, bounded=False)
    return field


def rotation(first, second):
    """The field on ℝ³ that turns one axis towards another."""
    outer = torch.zeros(3, 4, dtype=torch.float64)
    outer[second, first], outer[first, second] = 1, -1
    return Field("affine", outer, outer[:0])


def sphere_decoder():
    """Latitude, then longitude."""
    return Decoder(torch.eye(3).double()[0], [rotation(0, 2), rotation(0, 1)], [40, 40])


def arc(count=400, seed=0):
    """Three quarters of the unit circle."""
    angles = np.random.default_rng(seed).uniform(0, 1.5 * np.pi, count)
    return np.column_stack([np.cos(angles), np.sin(angles)])


def saddle(count=600, seed=0):
    x, y = np.random.default_rng(seed).uniform(-1, 1, (2, count))
    return np.column_stack([x, y, 0.4 * (x * x - y * y)])


def ball(count, seed=0):
    points = np.random.default_rng(seed).normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def terrain(count=6000, seed=0, noise=0.0):
    """Hills at survey coordinates, 100 m square."""
    generator = np.random.default_rng(seed)
    x, y = generator.uniform(0, 100, (2, count))
    return np.column_stack([x, y, hills(x, y) + generator.normal(0, noise, count)]) + CORNER


CORNER = np.array([500_000, 4_000_000, 0])


def hills(x, y):
    return 3 * np.sin(x / 7) * np.cos(y / 9)


def gaussian(count=2000, seed=0):
    """Six correlated columns, with two leading directions."""
    generator = np.random.default_rng(seed)
    axes = np.linalg.qr(generator.normal(size=(6, 6)))[0]
    return generator.normal(size=(count, 6)) * [5, 3, 1, 0.8, 0.5, 0.3] @ axes + 7


def relative_error(orbit):
    return orbit.test_error_ / orbit.radius_


class Slot:
    def __init__(self, content=None):
        self.saved = [content]

    def load(self):
        return self.saved[0]

    def save(self, content):
        self.saved.append(content)
