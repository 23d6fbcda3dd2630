import json
import re

import numpy as np
import pytest
from scipy import stats


def test_the_demo_shows_an_atlas_and_a_difference_that_is_real(orbit, tmp_path):
    orbit("demo", "--out", tmp_path)
    data = re.search(r'id="data">(.*?)</script>', (tmp_path / "report.html").read_text("utf-8"))
    digits, terrain = json.loads(data[1])

    named = digits["findings"][0]["answer"].split(", ")[0]
    rows = orbit.query(tmp_path, "SELECT label, exponent FROM lyapunov WHERE step = 16")
    own, rest = ([x for label, x in rows if (label == named) == side] for side in (True, False))
    assert stats.ttest_ind(own, rest, equal_var=False, alternative="greater").pvalue < 1e-6
    accuracy = digits["results"]["training"]["curves"]["accuracy"]["overall"]
    assert accuracy[0] < 0.9 < accuracy[-1]

    overall, (scene,) = terrain["results"]["overall"], terrain["results"]["scenes"]
    assert len(set(scene["triangle_charts"])) == overall["charts"] == 16
    assert overall["test_error"] < overall["local_pca_error"] / 2
    # Cones in cells of 74.7 by 92.5 m.
    expected = [
        74.7 * 92.5 * np.pi * radius**2 * height / 3 for radius, height in [(8, -70), (7, 90)]
    ]
    volumes = [region["volume"] for region in terrain["results"]["terrain"]["change"]["listed"]]
    assert volumes == pytest.approx(expected, rel=0.05)
