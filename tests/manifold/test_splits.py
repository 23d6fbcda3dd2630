import subprocess
import sys

import numpy as np
import pytest

from orbitlib.manifold import Moments, split_of


def test_splits_are_eight_to_one_to_one_even_on_a_lattice():
    lattice = np.indices((40, 40, 40)).reshape(3, -1).T
    shares = np.bincount(split_of(lattice, 0)) / len(lattice)
    np.testing.assert_allclose(shares, [0.8, 0.1, 0.1], atol=0.006)


def test_a_split_depends_only_on_the_point_and_the_seed():
    points = np.random.default_rng(0).normal(size=(30_000, 3)).round(1)
    splits = split_of(points, 5)
    assert np.array_equal(split_of(points[::-1] + 0.0, 5)[::-1], splits)
    assert np.mean(split_of(points, 6) == splits) == pytest.approx(0.66, abs=0.02)


def test_merged_moments_keep_their_digits_at_survey_offsets():
    small = np.random.default_rng(0).normal(size=(1000, 3)) * [1, 0.01, 0]
    first, *rest = (Moments.of(part) for part in np.split(small + 4e6, [0, 1, 400]))
    merged = sum(rest, first)
    assert merged.count == 1000
    np.testing.assert_allclose(merged.mean - 4e6, small.mean(axis=0), atol=1e-8)
    np.testing.assert_allclose(merged.deviations, small.std(axis=0), rtol=1e-7)
    assert merged.radius == pytest.approx(np.sqrt(small.var(axis=0).sum()))


def test_splits_and_moments_load_without_torch():
    code = (
        "import sys; from orbitlib.manifold import Moments, split_of; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
