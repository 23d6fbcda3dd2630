import json

import pyarrow as pa
import pytest

from orbitlib.files.locations import Location
from orbitlib.store.layout import Store
from orbitlib.store.publishing import open_run
from orbitlib.verdict.night import judge_night


@pytest.fixture
def store(tmp_path):
    return Store(Location.of(tmp_path))


@pytest.fixture
def night(store):
    """Judge a run of tables with a planted truth, and give its findings by topic."""

    def night(kind, settings=None, **tables):
        with open_run(store, "job", kind) as draft:
            for name, columns in tables.items():
                draft.write(name, pa.table(columns))
            rows = len(pa.table(next(iter(tables.values()))))
            run = draft.publish(settings=json.dumps(settings or {}), rows=rows)
        return {each.topic: each for each in judge_night(store, run, {}).findings}

    return night
