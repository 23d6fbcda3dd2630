"""The page's first screen shows the stored verdict, and judges nothing itself."""

import html
import json
import shutil

import pytest
from scipy import stats

from flows.cli import main
from tests.report.conftest import LINK, Report


@pytest.fixture
def findings(store, capsys):
    """By job and then topic, as a script gets them."""
    assert main(["report", str(store), "--format", "json"]) == 0
    jobs = json.loads(capsys.readouterr().out)["jobs"]
    return {job["job"]: {each["topic"]: each for each in job["findings"]} for job in jobs}


def test_the_first_screen_is_the_stored_findings_and_no_more(report, findings, stored):
    headlines = [line for job in findings for line in stored("findings", job).headline]
    assert list(map(html.unescape, report.headlines)) == headlines


def test_a_series_is_judged_once(report, findings):
    """Its growth rose from the first checkpoint to the second, and then fell."""
    assert findings["training"]["accuracy"]["level"] == "regressed"
    first_screen = report.text.partition('data-job="training"')[2].partition("</ul>")[0]
    assert first_screen.count("Relative growth") == 1
    assert first_screen.count("33.3%") == 1


def test_a_missed_tolerance_reaches_the_verdict(findings, stored):
    found = findings["bare"]["tolerance"]
    assert (found["level"], found["headline"]) == (
        "changed",
        "The fit misses its tolerance of 0.0001",
    )
    assert found["numbers"]["p95_error"] == stored("fits", "bare").p95_error[0] > 0.0001


def test_a_class_that_was_not_fitted_is_mentioned(findings):
    assert findings["curves"]["closeness"]["detail"].endswith("1 class had too few points.")


def test_the_sensitive_class_and_the_weak_one_are_named(findings, stored):
    found, images = findings["photos"], stored("lyapunov", "photos")
    assert found["sensitivity"]["numbers"]["above"] == [LINK]
    groups = [group for _, group in images.groupby("label").exponent]
    p_value = stats.f_oneway(*groups).pvalue
    assert found["sensitivity"]["numbers"]["p_value"] == pytest.approx(p_value, rel=1e-6)
    assert found["weak_classes"]["headline"] == "Accuracy is lowest in green"
    doubted = images[images.correct.eq(False)].nsmallest(1, "label_probability")
    assert [found["doubtful_label"]["numbers"]["path"]] == list(doubted.path)


def test_the_conjecture_is_tested_by_spearmans_correlation(findings, stored):
    links, images = findings["photos"]["boundary_link"]["numbers"], stored("lyapunov", "photos")
    for column in ("boundary_distance", "margin"):
        pair = images.exponent.to_numpy(), images[column].to_numpy()
        assert links[column]["rho"] == pytest.approx(stats.spearmanr(*pair).statistic)
    resampled = stats.bootstrap(
        pair, lambda *two: stats.spearmanr(*two)[0], paired=True, n_resamples=400, random_state=0
    )
    interval = [links["margin"]["ci_low"], links["margin"]["ci_high"]]
    assert interval == pytest.approx(list(resampled.confidence_interval), abs=0.04)


def test_a_vanished_class_is_news(findings):
    found = findings["photos"]["classes"]
    assert (found["level"], found["headline"]) == ("changed", "1 class vanished: kind_69")


def test_chaos_is_found_in_the_wide_networks_of_large_variance(findings):
    assert (
        findings["sweep"]["chaos"]["headline"] == "Chaos begins at width 48, for variances 4 to 8"
    )
    assert findings["relu"]["chaos"]["numbers"]["chaotic"] == []


def test_history_shows_what_each_night_stored(report, stored):
    runs = report.table("photos", "Runs")[::-1]
    for night, shown in enumerate(runs.Findings.fillna("")):
        news = stored("findings", "photos", night).query("level != 'ok'").headline
        assert shown == "\n".join(news)
    rings = report.traces("photos", "Classes across runs")["shifted beyond chance"]
    assert set(rings["text"]) == {"red", "green", LINK}


def test_runs_without_stored_findings_are_listed_and_not_tested_again(copy):
    shutil.rmtree(copy / "findings")
    report = Report(copy, "photos")
    runs = report.table("photos", "Runs")
    assert (len(runs), "Level" in runs) == (3, False)
    assert "shifted beyond chance" not in report.traces("photos", "Classes across runs")
    assert "1 class vanished: kind_69" in report.headlines  # only the last night is judged now
