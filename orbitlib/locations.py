"""Files and folders, local or at any URI that `pyarrow.fs` opens."""

from __future__ import annotations

import contextlib
import os
import posixpath
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from pyarrow import fs

from orbitlib.errors import InputError

_LOCAL = fs.LocalFileSystem()
_LOOKS = 5


@cache
def _connect(bucket: str) -> fs.FileSystem:
    try:
        return fs.FileSystem.from_uri(bucket)[0]
    except pa.ArrowInvalid as error:
        raise InputError(f"{bucket.partition('?')[0]}: {error}") from None


def _make_folder(folder: Path) -> None:
    """`exist_ok` alone takes a folder that another run removes meanwhile for a file in the way."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        found = Path(error.filename)
        if found.is_file() or found.is_symlink():
            raise


@dataclass(frozen=True, order=True)
class Location:
    """A path and the storage that it is on.

    It holds only text, so each process that receives one finds its own credentials.
    """

    path: str
    scheme: str = ""
    options: str = ""

    @classmethod
    def of(cls, where: str | os.PathLike[str] | Location) -> Location:
        """Parse a URI, or a local path, which becomes absolute."""
        if isinstance(where, Location):
            return where
        text = os.fspath(where)
        if "://" not in text:
            return cls(os.path.normpath(Path(text).expanduser().absolute()))
        parts = urlsplit(text)
        if parts.scheme == "file":
            return cls.of(unquote(parts.path))
        if "@" in parts.netloc:
            raise InputError(
                f"{parts.scheme}://…: credentials in a URI would be recorded with the run. "
                "Put them in the environment or in the storage's own configuration file."
            )
        return cls((parts.netloc + parts.path).rstrip("/"), parts.scheme, parts.query)

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        return f"{self.scheme}://{self.path}" + (f"?{self.options}" if self.options else "")

    def __truediv__(self, name: str) -> Location:
        return self.at(posixpath.join(self.path, name))

    def at(self, path: str) -> Location:
        """Another full path on the same storage."""
        return Location(path, self.scheme, self.options)

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def filesystem(self) -> fs.FileSystem:
        if self.is_local:
            return _LOCAL
        return _connect(str(self.at(self.path.partition("/")[0])))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def suffix(self) -> str:
        """The extension in lower case, with its dot."""
        return posixpath.splitext(self.path)[1].lower()

    @property
    def parent(self) -> Location:
        return self.at(posixpath.dirname(self.path))

    def info(self) -> fs.FileInfo:
        return self.filesystem.get_file_info(self.path)

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self.info().type == fs.FileType.Directory)

    def entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        """What the folder holds, in order of path; nothing if it does not exist."""
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        try:
            return sorted(self.filesystem.get_file_info(selector), key=lambda entry: entry.path)
        except FileNotFoundError:  # pyarrow raises this for a missing folder that then appears
            if recursive:
                raise
            return []

    def open(self) -> pa.NativeFile:
        """The file, seekable and in binary."""
        return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with self.open() as file:
            return bytes(file.read())

    def snapshot(self) -> bytes | None:
        """A small file that another run may replace or delete at any moment; None if it is gone.

        An object store is asked for the size first and for the bytes afterwards. A change in
        between shows as a cut-off file, or as an error that does not name its cause.
        """
        failure = OSError(f"{self} keeps changing while it is read.")
        for _ in range(_LOOKS):
            try:
                content = self.read()
            except FileNotFoundError:
                return None
            except OSError as error:
                failure = error
            else:
                if self.is_local or len(content) == self.info().size:
                    return content
        raise failure

    @contextlib.contextmanager
    def writing(self) -> Iterator[pa.NativeFile]:
        """A stream whose bytes appear under this name all at once, or not at all."""
        if not self.is_local:
            # An object store shows an object only when it is closed, but closing after an error
            # would show half of one.
            buffer = pa.BufferOutputStream()
            yield buffer
            with self.filesystem.open_output_stream(self.path, compression=None) as stream:
                stream.write(buffer.getvalue())
            return
        _make_folder(Path(self.parent.path))
        draft = Path(self.parent.path, f".{uuid.uuid4().hex}.draft")
        try:
            with pa.OSFile(str(draft), "wb") as stream:
                yield stream
                os.fsync(stream.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def write(self, content: bytes) -> None:
        with self.writing() as stream:
            stream.write(content)

    def remove(self) -> None:
        """Delete the file, or the folder and all that it holds, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_folder():
                self.filesystem.delete_dir(self.path)
            else:
                self.filesystem.delete_file(self.path)
