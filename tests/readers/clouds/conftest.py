import pytest

from orbitlib.errors import InputError
from orbitlib.readers.clouds import plan_cloud, read_cloud, read_piece


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def refusal():
    """The one-line message with which a cloud is refused, by the plan unless `late`."""

    def refusal(path, *, late=False, **options):
        with pytest.raises(InputError) as raised:
            (read_cloud if late else plan_cloud)(path, **options)
        assert "\n" not in str(raised.value)
        return str(raised.value)

    return refusal


@pytest.fixture
def accounts():
    """The rows that were read, and the reason for each that was not."""

    def accounts(path, **options):
        chunks = [c for piece in plan_cloud(path, **options).pieces for c in read_piece(piece)]
        rejects = [reject for chunk in chunks for reject in chunk.rejects.to_pylist()]
        rows = [row for chunk in chunks for row in chunk.rows.tolist()]
        return rows, {reject["row"]: reject["reason"] for reject in rejects}

    return accounts


@pytest.fixture
def small_pieces(monkeypatch):
    """Pieces and blocks so small that a small file has many."""
    monkeypatch.setattr("orbitlib.readers.clouds.plan.PIECE_ROWS", 40)
    monkeypatch.setattr("orbitlib.readers.clouds.table._BLOCK_ROWS", 16)
    monkeypatch.setattr("orbitlib.readers.clouds.formats.text.stream.BLOCK_BYTES", 3000)
    monkeypatch.setattr("orbitlib.readers.clouds.formats.text.stream._SMALL_BYTES", 500)
