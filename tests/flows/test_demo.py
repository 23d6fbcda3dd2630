import json
import re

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
    assert len(set(scene["triangle_charts"])) == overall["charts"] > 30
    assert overall["test_error"] < overall["local_pca_error"] / 2
