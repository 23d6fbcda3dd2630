import base64
import io
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats


def test_statistics_agree_with_scipy_and_pandas(lab):
    rows = lab.images(["ant", "bee", None, "owl"], each=30)
    unusable = [
        rows[0] | {"path": str(index), "sha256": str(index)} | change
        for index, change in enumerate(
            [{"exponent": e} for e in (-np.inf, np.nan, None)]
            + [{"converged": False, "exponent": 9}]
        )
    ]
    lab.lyapunov(rows + unusable)
    job = lab.report()["photos"]
    data, frame = job["results"], pd.DataFrame(rows)
    near = {"rel": 1e-5}

    assert (data["overall"]["count"], data["overall"]["excluded"]) == (120, 4)
    assert [i["path"] for i in data["most"]] == list(frame.nlargest(8, "exponent").path)
    assert [i["path"] for i in data["least"]] == list(frame.nsmallest(8, "exponent").path)
    for name, column in (("exponent", "exponent"), ("perturbation", "perturbation_exponent")):
        counts = data["histograms"][name]["counts"]
        assert counts == list(np.histogram(frame[column], len(counts))[0])

    groups = [group for _, group in frame.groupby("label", dropna=False).exponent]
    assert data["variance"]["within"] == pytest.approx(np.mean([g.var() for g in groups]), **near)
    assert data["variance"]["overall"] == pytest.approx(frame.exponent.var(), **near)
    assert data["variance"]["p_value"] == pytest.approx(stats.f_oneway(*groups).pvalue, **near)
    widest = max(groups, key=pd.Series.var).sort_values()
    shown = [image["exponent"] for image in data["variable"][0]["images"]]
    assert shown == pytest.approx(list(widest.iloc[[0, 1, -2, -1]]), **near)

    profiles = np.stack(frame.layer_growth)
    assert data["growth"]["high"] == pytest.approx(np.quantile(profiles, 0.95, axis=0), **near)
    assert data["growth"]["most"] == pytest.approx(profiles[frame.exponent.argmax()], **near)

    def rho(exponent, margin):
        return stats.spearmanr(exponent, margin).statistic

    margin, pair = data["margin"], (frame.exponent.to_numpy(), frame.margin.to_numpy())
    assert frame.margin.duplicated().any()
    assert margin["rho"] == pytest.approx(rho(*pair), **near)
    resampled = stats.bootstrap(pair, rho, paired=True, n_resamples=400, random_state=0)
    interval = [margin["ci_low"], margin["ci_high"]]
    assert interval == pytest.approx(list(resampled.confidence_interval), abs=0.04)
    assert [finding["answer"] for finding in job["findings"][:2]] == ["owl", "Yes"]


def test_thumbnails_are_of_the_images_that_were_measured(lab):
    rows = lab.images(["ant"], each=3)
    lab.lyapunov(rows, images=lab.photograph(rows))
    Image.new("RGB", (9, 9)).save(lab.folder / "images" / "0/1.png")
    (lab.folder / "images" / "0/2.png").unlink()

    thumbnails = lab.report()["photos"]["results"]["thumbnails"]
    assert list(thumbnails) == ["0/0.png"]
    image = Image.open(io.BytesIO(base64.b64decode(thumbnails["0/0.png"].partition(",")[2])))
    assert image.size == (176, 88)
    assert image.getpixel((50, 50)) == pytest.approx((200, 30, 30), abs=3)

    shutil.rmtree(lab.folder / "images")
    results = lab.report()["photos"]["results"]
    assert (results["thumbnails"], len(results["most"])) == ({}, 3)


def test_of_too_many_classes_both_ends_are_kept(lab):
    rows = lab.images([f"c{index}" for index in range(2500)], each=1)
    lab.lyapunov(rows)
    ranked = [row["label"] for row in sorted(rows, key=lambda row: -row["exponent"])]
    kept = [row["label"] for row in lab.report()["photos"]["results"]["classes"]]
    assert kept == ranked[:1000] + ranked[-1000:]
