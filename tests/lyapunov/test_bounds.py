import math
from itertools import product

import numpy as np
import pytest
import torch

from orbitlib.errors import InputError
from orbitlib.lyapunov.bounds import depth_lower_bound, vc_lower_bound, vc_upper_bound
from orbitlib.lyapunov.complexity import affine_margin, epsilon_complexity
from orbitlib.lyapunov.entropy import ensemble_entropy, spectrum_entropy


def test_theorem_5_on_stripes_that_tent_maps_fold_apart():
    # 16 cells each hold both classes, and a tent map adds one bit.
    points = (np.arange(32) + 0.5) / 32
    labels = np.tile([0, 1, 1, 0], 8)
    bits = epsilon_complexity(points, labels, 1 / 16, origin=0).bits
    assert depth_lower_bound(bits, spectrum_entropy([math.log(2)])) == 4

    margins = []
    for _ in range(4):
        points = 2 * np.minimum(points, 1 - points)
        margins.append(affine_margin(points, labels))
    assert margins[:3] == [0, 0, 0]
    assert margins[3] > 0


def test_theorem_5_without_complexity_or_entropy():
    assert depth_lower_bound(0, 0) == 0
    assert depth_lower_bound(3, 0) == math.inf
    assert depth_lower_bound(3, 0.4) == 7.5


def test_theorem_6_on_networks_that_shatter_three_points():
    weights = torch.tensor(list(product([-2.0, 2.0], repeat=3)))
    networks = [[lambda x, w=weight: torch.tanh(x @ w), torch.tanh] for weight in weights]
    assert vc_upper_bound(2, ensemble_entropy(networks, torch.eye(3), 0.5)) == 3


def test_theorem_7():
    assert [vc_lower_bound(depth) for depth in (1, 101)] == [4, 104]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (depth_lower_bound, (-1, 1), "^complexity"),
        (depth_lower_bound, (1, math.nan), "^entropy"),
        (vc_upper_bound, (0, 1), "^depth"),
        (vc_upper_bound, (1, -1), "^entropy"),
        (vc_lower_bound, (1.5,), "^depth"),
    ],
)
def test_bad_arguments(function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(*arguments)
