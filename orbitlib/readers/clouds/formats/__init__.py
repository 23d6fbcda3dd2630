"""The file formats. Each has a function that inspects a file and returns a `Table`."""

from collections.abc import Callable

from orbitlib.files.locations import Location
from orbitlib.readers.clouds.formats import e57, las, meshes, npy, parquet, pcd, ply
from orbitlib.readers.clouds.formats.text import layout
from orbitlib.readers.clouds.table import Table

FORMATS: dict[str, Callable[[Location], Table]] = {
    ".parquet": parquet.inspect,
    ".pq": parquet.inspect,
    ".npy": npy.inspect,
    ".npz": npy.inspect_archive,
    ".csv": layout.inspect,
    ".tsv": layout.inspect,
    ".txt": layout.inspect,
    ".xyz": layout.inspect,
    ".pts": layout.inspect,
    ".asc": layout.inspect,
    ".ply": ply.inspect,
    ".las": las.inspect,
    ".laz": las.inspect,
    ".pcd": pcd.inspect,
    ".obj": meshes.inspect,
    ".off": meshes.inspect,
    ".stl": meshes.inspect_stl,
    ".e57": e57.inspect,
}


def inspect_file(location: Location, header: bool | None) -> Table:
    """A file as a table. `header` says whether a text file's first row of numbers is names."""
    inspect = FORMATS[location.suffix]
    return layout.inspect(location, header) if inspect is layout.inspect else inspect(location)
