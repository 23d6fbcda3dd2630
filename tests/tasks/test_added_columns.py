"""Optional columns join the rows that are stored, through a worker's own code and the ledger."""

import faulthandler
import math

import pyarrow as pa
import pytest
import torch
from torch import nn

from benchmarks.lyapunov.gpu import Stored
from orbitlib.files.locations import Location
from orbitlib.lyapunov.measure import estimates
from orbitlib.lyapunov.measure.method import Method
from orbitlib.lyapunov.measure.options import Options
from orbitlib.lyapunov.models.networks import as_network
from orbitlib.lyapunov.models.preprocessing import Preprocessing
from orbitlib.readers.images.entries import entries_table
from orbitlib.readers.images.listing import list_images
from orbitlib.store.parts import list_parts
from orbitlib.store.reuse.ledger import Ledger
from tasks.cluster.context import Context
from tasks.lyapunov.worker import ImageWork, compute_images
from tests.pictures import samples, write_folders


@pytest.fixture
def night(tmp_path):
    """Computes what the shards of earlier calls lack, and returns the rows."""
    entries = list_images(write_folders(tmp_path / "in", samples(3))).entries
    shards = Location.of(tmp_path / "shards")

    def run(weight, **settings):
        model = nn.Sequential(nn.Flatten(), nn.Linear(192, len(weight), bias=False))
        model[1].weight.data = weight
        network = as_network(model, "logits", example=torch.zeros(1, 3, 8, 8))
        options = Options(**settings)
        ledger = Ledger([*options.columns, "confidence"], lambda label: None)
        ledger.add(0, entries_table(entries))
        ledger.read(list_parts(shards))
        method = Method("seeded", "", Preprocessing(8), network.depth, options)
        context = Context("cpu", torch.get_num_threads(), 60, None)
        work = ImageWork(method, Stored(network), shards)
        list(compute_images([entries], context, work, ledger.known()))
        ledger.read(list_parts(shards))
        assert not ledger.unsettled()
        return pa.concat_tables(rows for _, _, rows in ledger.rows()).sort_by("path")

    yield run
    faulthandler.cancel_dump_traceback_later()


def test_adding_the_entropy_solves_for_no_exponent(night, monkeypatch):
    weight = torch.eye(4, 192) * torch.tensor([[8], [2], [0.5], [0]])
    before = night(weight)
    monkeypatch.setattr(estimates, "top_singular_values", None)
    after = night(weight, entropy=True)
    assert after.select(before.column_names) == before
    assert after["entropy"].to_pylist() == pytest.approx([4] * 3)
    assert after["density"][0].as_py() == [
        {"ln_sigma": pytest.approx(math.log(value)), "count": 1} for value in (0.5, 2, 8)
    ]


def test_a_number_that_is_unknown_still_settles_its_image(night):
    rows = night(torch.full((4, 192), math.nan), entropy=True, boundary=True)
    assert rows["entropy"].null_count == 3 and rows["density"].to_pylist() == [[]] * 3
