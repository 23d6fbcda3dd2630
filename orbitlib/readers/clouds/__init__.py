"""Point clouds: `read_cloud` for one that fits in memory, else `plan_cloud` and `read_piece`."""

from orbitlib.readers.clouds.plan import CloudPlan, Piece, plan_cloud
from orbitlib.readers.clouds.reading import Chunk, Cloud, read_cloud, read_piece
from orbitlib.readers.clouds.sources import CloudFile

__all__ = [
    "Chunk",
    "Cloud",
    "CloudFile",
    "CloudPlan",
    "Piece",
    "plan_cloud",
    "read_cloud",
    "read_piece",
]
