"""List the images inside tar and Parquet files."""

from __future__ import annotations

from collections.abc import Sequence

from orbitlib.readers.images.archives import read_members
from orbitlib.readers.images.entries import Entry, Reject
from orbitlib.store.parts import write_part
from orbitlib.store.reuse.image_index import Index
from tasks.cluster.context import Context, unreadable_on_node


def index_archives(
    archives: Sequence[Entry], context: Context, index: Index
) -> list[Reject | None]:
    """The result for an archive that may not be read is a reject."""
    results: list[Reject | None] = []
    for archive in archives:
        try:
            members = read_members(archive, index.label_column, context.alive)
        except FileNotFoundError:
            raise unreadable_on_node(archive.file) from None
        except PermissionError:
            results.append(Reject(archive.path, "unreadable: Permission denied"))
        else:
            write_part(index.part(archive), members)
            results.append(None)
        context.alive()
    return results
