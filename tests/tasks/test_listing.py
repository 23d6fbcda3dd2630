from types import SimpleNamespace

import pytest

from orbitlib.files.locations import Location
from orbitlib.readers.images.listing import list_images
from orbitlib.store.reuse.image_index import Index, partition
from tasks.lyapunov.inputs import index_archives
from tests.pictures import picture, write_parquet, write_tar
from tests.readers.trees import images, laid_out


@pytest.mark.parametrize(("write", "name"), [(write_tar, "a.tar"), (write_parquet, "a.parquet")])
def test_a_worker_gives_signs_of_life_inside_one_long_archive(tmp_path, write, name):
    (archive,) = list_images(write(tmp_path / name, [("ant", picture(0))] * 600)).archives
    index, signs = Index(Location.of(tmp_path / "index"), None), []
    context = SimpleNamespace(alive=lambda: signs.append(index.part(archive).exists()))
    assert index_archives([archive], context, index) == [None]
    assert signs.count(False) > 3
    assert len(index.members(archive)) == 600


def test_the_stored_index_names_an_archives_other_files(tmp_path, caplog):
    listing = list_images(laid_out(tmp_path, "zip", images("a.jpg") | {"a.xml": b"<a>"}))
    index = Index(Location.of(tmp_path / "index"), None)
    index_archives(listing.archives, SimpleNamespace(alive=lambda: None), index)
    (tmp_path / "set.zip").unlink()
    for _ in ("from the table of members", "from the outlines"):
        partition(listing, index, None, 0, save=True)
    assert caplog.text.count("set.zip#a.xml") == 2
