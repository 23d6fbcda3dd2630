"""List the images inside tar and Parquet files, and keep each list for as long as its file."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa

from orbitlib.locations import Location
from orbitlib.readers.image_sets import Entry, Listing, Reject, list_archive
from orbitlib.store.parts import read_part, write_part
from tasks.workers.runtime import Context, unseen

_SCHEMA = pa.schema(
    {
        "member": pa.string(),
        "label": pa.string(),
        "size": pa.int64(),
        "offset": pa.int64(),
        "reason": pa.string(),
        "is_meant_as_image": pa.bool_(),
    }.items()
)


def index_name(archive: Entry) -> str:
    return f"{archive.stamp}.parquet"


def index_archives(archives: Sequence[Entry], context: Context, folder: Location) -> list[None]:
    for archive in archives:
        if not archive.file.exists():
            raise unseen(archive.file)
        listing = list_archive(archive._replace(path="", label=None))
        rows = [entry._asdict() | {"member": entry.path} for entry in listing.entries]
        rows += [reject._asdict() | {"member": reject.source} for reject in listing.rejects]
        write_part(folder / index_name(archive), pa.Table.from_pylist(rows, _SCHEMA))
        context.alive()
    return [None] * len(archives)


def read_index(archive: Entry, folder: Location) -> Listing:
    listing = Listing()
    for row in read_part(folder / index_name(archive)).to_pylist():
        path = archive.path + row["member"]
        if row["reason"]:
            listing.rejects.append(Reject(path, row["reason"], row["is_meant_as_image"]))
        else:
            label = archive.label if row["label"] is None else row["label"]
            listing.entries.append(
                archive._replace(path=path, label=label, size=row["size"], offset=row["offset"])
            )
    return listing
