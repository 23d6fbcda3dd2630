"""The Point Cloud Library's PCD, through pypcd4."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from orbitlib.locations import Location
from orbitlib.readers.clouds.formats import records
from orbitlib.readers.clouds.table import (
    Block,
    FormatError,
    Request,
    Table,
    block_rows,
    damaged,
    require_at_most,
    truncated,
)

SIZE_LIMIT = 256 * 2**20


@dataclass(frozen=True, kw_only=True)
class CompressedPcd(Table):
    """One LZF block holds all the points, so it is read whole."""

    def blocks(self, request: Request, span: range | None) -> Iterator[Block]:
        from pypcd4 import PointCloud

        with io.BufferedReader(self.location.open()) as file:
            try:
                points = PointCloud.from_fileobj(file).pc_data
            except (RuntimeError, TypeError) as error:
                raise damaged(error) from error
        size = block_rows(8 * request.dimension)
        for start in range(0, len(points), size):
            yield Block.of(points[start : start + size], request)


def inspect(location: Location) -> Table:
    from pypcd4 import MetaData

    header, offset = records.header_lines(location, b"DATA")
    try:
        metadata = MetaData.parse_header(header)
        dtype = metadata.build_dtype()
    except (ValueError, LookupError):
        raise FormatError("its header is not that of PCD 0.7. Export it again.") from None
    rows = metadata.points
    if metadata.data == "ascii":
        table = records.lines(location, dtype, offset, rows)
    elif metadata.data == "binary" or not rows:
        table = records.binary(location, dtype, offset, rows)
    else:
        require_at_most(rows * dtype.itemsize, SIZE_LIMIT, "a compressed PCD file")
        with location.open() as file:
            (packed,) = struct.unpack("<I", file.read_at(4, offset))
            if file.size() < offset + 8 + packed:
                raise truncated(f"it promises {offset + 8 + packed} bytes and has {file.size()}")
        columns = records.columns_of(np.empty(0, dtype))
        table = CompressedPcd(location=location, columns=columns, rows=rows)
    # pypcd4 gives padding fields random names that begin with "#".
    return replace(table, columns=tuple(c for c in table.columns if not c.name.startswith("#")))
