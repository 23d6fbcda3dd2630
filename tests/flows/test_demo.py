import json

import numpy as np
import pytest
from scipy import stats


def test_the_demo_shows_an_atlas_and_a_difference_that_is_real(orbit, tmp_path):
    orbit("demo", "--out", tmp_path)
    first_screen = (tmp_path / "report.html").read_text("utf-8").partition("<section")[0]
    assert [first_screen.count(fact) for fact in ("Relative growth", "regions changed")] == [1, 1]

    ((numbers,),) = orbit.query(
        tmp_path, "SELECT numbers FROM findings WHERE topic = 'sensitivity'"
    )
    named = json.loads(numbers)["above"][0]
    rows = orbit.query(tmp_path, "SELECT label, exponent FROM lyapunov WHERE step = 16")
    own, rest = ([x for label, x in rows if (label == named) == side] for side in (True, False))
    assert stats.ttest_ind(own, rest, equal_var=False, alternative="greater").pvalue < 1e-6
    sql = "SELECT avg(correct::INT) FROM lyapunov GROUP BY step ORDER BY step"
    (first,), *_, (last,) = orbit.query(tmp_path, sql)
    assert first < 0.9 < last

    sql = "SELECT charts, test_error < local_pca_error / 2 FROM fits"
    assert orbit.query(tmp_path, sql) == [(16, True)]
    # Cones in cells of 74.7 by 92.5 m.
    expected = [
        74.7 * 92.5 * np.pi * radius**2 * height / 3 for radius, height in [(8, -70), (7, 90)]
    ]
    volumes = orbit.query(tmp_path, "SELECT volume FROM regions ORDER BY volume")
    assert np.ravel(volumes) == pytest.approx(expected, rel=0.05)
