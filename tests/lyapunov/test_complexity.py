import math
from collections import defaultdict

import numpy as np
import pytest
from sklearn.svm import SVC

from orbitlib.errors import InputError
from orbitlib.lyapunov.complexity import Complexity, affine_margin, epsilon_complexity


@pytest.mark.parametrize("cells", [4, 8, 16])
def test_a_diagonal_boundary_crosses_one_cell_of_each_row(cells):
    points = (np.indices((64, 64)).reshape(2, -1).T + 0.5) / 64
    labels = points[:, 0] > points[:, 1]
    result = epsilon_complexity(points, labels, math.sqrt(2) / cells, origin=[0, 0])
    assert result == Complexity(hybrid_cells=cells, occupied_cells=cells**2)
    assert result.bits == math.log2(cells)


def test_a_line_by_hand():
    points, labels = [0, 0.4, 1.2, 1.6, 2.1, 2.2, 2.3], list("abaaabc")
    assert epsilon_complexity(points, labels, 1) == Complexity(2, 3)
    assert epsilon_complexity(points, labels, 1, origin=0.35) == Complexity(2, 3)
    assert epsilon_complexity(points, labels, 1, origin=0.05) == Complexity(1, 4)
    apart = epsilon_complexity(points, labels, 0.01)
    assert (apart.hybrid_cells, apart.bits) == (0, 0)


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_against_a_dictionary_of_cells(dimension):
    rng = np.random.default_rng(dimension)
    points, labels = rng.normal(size=(200, dimension)), rng.integers(3, size=200)
    cells = defaultdict(set)
    for point, label in zip(points, labels, strict=True):
        cells[tuple(math.floor(x * math.sqrt(dimension) / 0.8) for x in point)].add(label)
    expected = Complexity(sum(len(cell) > 1 for cell in cells.values()), len(cells))
    assert epsilon_complexity(points, labels, 0.8, origin=0) == expected


@pytest.mark.parametrize(
    ("points", "labels", "margin"),
    [
        ([0, 1, 4, 9], "aabb", 1.5),
        ([[0, 0], [2, 0], [0, 2]], "abb", math.sqrt(2) / 2),
        ([[0, 0], [1, 1], [0, 1], [1, 0]], "aabb", 0),
        ([3, 3], "ab", 0),
        ([1e9, 1e9 + 1], "ba", 0.5),
        ([[-1, 0], [1, 0], [-0.9, 2e-3], [0.5, 2e-3]], "aabb", 1e-3),
    ],
)
def test_margins_by_hand(points, labels, margin):
    assert affine_margin(points, list(labels)) == pytest.approx(margin)


@pytest.mark.parametrize("seed", range(4))
def test_margin_against_a_support_vector_machine(seed):
    points = np.random.default_rng(seed).normal(size=(60, 4))
    labels = points.sum(axis=1) > 0.5
    machine = SVC(kernel="linear", C=1e6, tol=1e-8).fit(points, labels)
    expected = 1 / np.linalg.norm(machine.coef_)
    assert affine_margin(points, labels) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: epsilon_complexity([], [], 1), "^points"),
        (lambda: epsilon_complexity([0, math.nan], [0, 1], 1), "^points"),
        (lambda: epsilon_complexity([0, 1], [0], 1), "^labels"),
        (lambda: epsilon_complexity([0, 1], ["a", None], 1), "missing"),
        (lambda: epsilon_complexity([0, 1], [0, 1], -1), "^epsilon"),
        (lambda: epsilon_complexity([0, 1], [0, 1], 1e-30), "finer"),
        (lambda: epsilon_complexity([0, 1], [0, 1], 1, origin=[0, 0]), "^origin"),
        (lambda: affine_margin([0, 1, 2], [0, 1, 2]), "exactly two"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call()
