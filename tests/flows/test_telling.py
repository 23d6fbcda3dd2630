"""Checks, causes and messages, on a store whose one job needs no cluster."""

import duckdb
import pyarrow as pa
import pytest

from flows import messages
from orbitlib.errors import InputError
from orbitlib.files.locations import Location
from orbitlib.store.checks import validate_check
from orbitlib.store.layout import Store
from orbitlib.store.publishing import open_run
from orbitlib.verdict.night import judge_night, read_verdicts
from orbitlib.verdict.verdict import Verdict

PIVOT = "FROM (PIVOT (SELECT label, mean FROM lyapunov_classes) ON label USING max(mean))"


@pytest.fixture
def store(tmp_path):
    return Store(Location.of(tmp_path))


@pytest.mark.parametrize(
    ("sql", "example"),
    [
        (f"{PIVOT} WHERE ant < bee; ", "ant = 0.333333, bee = 2"),
        (f"{PIVOT} WHERE ant > bee -- never", None),
        (
            "SELECT 'infinity'::TIMESTAMP AS t, '-infinity'::DATE AS t",
            "t = infinity, t = -infinity",
        ),
        ("SELECT ['infinity'::TIMESTAMPTZ] AS a, NULL AS b", "a = [infinity]"),
        ("SELECT DATE '20000-01-01' AS a, TIME '24:00:00' AS b", "a = 20000-01-01, b = 24:00:00"),
    ],
)
def test_any_query_can_be_a_check(store, sql, example):
    if "PIVOT" in sql and duckdb.__version__.startswith("1."):
        pytest.skip("DuckDB 1 parses a PIVOT as two statements")
    validate_check("own", sql, "lyapunov", {"`classes`": ["accuracy"]})
    with open_run(store, "job", "lyapunov") as draft:
        draft.write("lyapunov_classes", pa.table({"label": ["ant", "bee"], "mean": [1 / 3, 2]}))
        run = draft.publish(settings="{}")
    (found,) = (f for f in judge_night(store, run, {"own": sql}).findings if f.topic == "check")
    assert found.detail == (f"It found 1 row, first: {example}" if example else '"own".')


@pytest.mark.parametrize(
    "sql", [f"CREATE TABLE t AS {PIVOT}", f"{PIVOT}; FROM runs", "PIVOT t ON a"]
)
def test_a_pivot_must_be_one_query_of_the_jobs_tables(sql):
    with pytest.raises(InputError):
        validate_check("own", sql, "lyapunov", {})


def test_an_error_without_text_is_a_failure_and_cannot_be_accepted(store, bare_orbit):
    with pytest.raises(MemoryError), open_run(store, "job", "lyapunov"):
        raise MemoryError
    ((finding,),) = (verdict.findings for verdict in read_verdicts(store))
    assert (finding.headline, finding.detail) == ("The run failed", "MemoryError")
    assert "cannot be accepted" in bare_orbit.refuses("accept", store.root, "--job", "job")
    assert 'no finished run or job "jab"' in bare_orbit.refuses(
        "accept", store.root, "--job", "jab"
    )


def test_a_query_for_an_infinite_time_gets_a_remedy(store, bare_orbit):
    with open_run(store, "job", "lyapunov") as draft:
        draft.publish(settings="{}")
    assert "Cast it" in bare_orbit.refuses("query", store.root, "SELECT 'infinity'::TIMESTAMP")


def test_a_long_message_is_cut_to_its_services_limit(inbox, monkeypatch):
    monkeypatch.setenv("ORBIT_NOTIFY", inbox[0])
    services = messages.recipients()
    assert messages.send(services, Verdict.of_failure("job", "word " * 20_000), "store")
    ((text,), limit) = (each["message"] for each in inbox[1]), services[0].body_maxlen
    assert text.startswith("The run failed. word")
    assert 0.9 * limit < len(text) <= limit
