"""Files and folders, local or at any URI that `pyarrow.fs` opens."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from orbitlib.errors import InputError
from orbitlib.files.scratch import scratch_folder

MOST_CONNECTIONS = 512
_LOCAL = fs.LocalFileSystem()
_LOOKS, _LISTINGS = 5, 10
_S3_TRIES = 7
_BUCKET = "{}"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_SECRET_OPTION = re.compile(r"(^|&)(sig|client_secret|\w*(password|token|_key))=", re.IGNORECASE)
_ATOMIC_WRITES = ("s3", "gcs")
"""These show an object only when it is closed, and need no folder for it."""


@cache
def _connect(bucket: str) -> fs.FileSystem:
    # pyarrow allows a new client as many connections as its I/O pool has threads, or else 25.
    threads = pa.io_thread_count()
    pa.set_io_thread_count(max(threads, MOST_CONNECTIONS))
    try:
        storage = fs.FileSystem.from_uri(bucket)[0]
        if storage.type_name != "s3":
            return storage
        # A URI cannot ask for more than three tries. The pauses between them double, up to 20 s.
        (options,) = storage.__reduce__()[1]
        return fs.S3FileSystem(**options, retry_strategy=fs.AwsStandardS3RetryStrategy(_S3_TRIES))
    except (ValueError, ImportError, pa.ArrowNotImplementedError) as error:
        raise InputError(f"{bucket.partition('?')[0]}: {error}") from None
    finally:
        pa.set_io_thread_count(threads)


def _split_uri(scheme: str, rest: str) -> tuple[str, str]:
    """The path as pyarrow's file system takes it, and the URI with a slot for that path's first
    part. pyarrow could tell the path, but only by connecting, and it would unquote the keys."""
    authority, slash, below = rest.partition("/")
    user, at, host = authority.rpartition("@")
    if scheme in ("hdfs", "viewfs"):
        return f"/{below}", f"{scheme}://{authority}{_BUCKET}"
    if scheme in ("abfs", "abfss") and user and ".dfs." in host:  # container@account
        return f"{user}{slash}{below}", f"{scheme}://{_BUCKET}@{host}"
    if scheme in ("abfs", "abfss") and re.search(r"[.:]", host):  # the container follows the host
        return below, f"{scheme}://{authority}/{_BUCKET}"
    if scheme.startswith("fsspec+") or scheme == "mock":
        try:
            path = fs.FileSystem.from_uri(f"{scheme}://{rest}")[1]
        except (ValueError, ImportError) as error:
            raise InputError(f"{scheme}://{rest}: {error}") from None
        start = rest.removesuffix(path) if rest.endswith(path) else ""
        return path, f"{scheme}://{start}{_BUCKET}"
    return f"{host}{slash}{below}", f"{scheme}://{user}{at}{_BUCKET}"


def is_storage_error(error: BaseException) -> bool:
    """Whether the storage is at fault. pyarrow raises OSError for a file's content too."""
    is_remote = re.search(r"AWS Error|google::cloud|Azure Error", str(error))
    return bool(is_remote or getattr(error, "errno", None))


@contextlib.contextmanager
def denials() -> Iterator[None]:
    """Raise a bucket's 403 as the `PermissionError` that a disk would raise."""
    try:
        yield
    except OSError as error:
        if re.search(r"AWS Error (ACCESS_DENIED|\w+ \(HTTP status 403\))", str(error)):
            raise PermissionError(errno.EACCES, str(error)) from None
        raise


def _make_folder(folder: Path) -> None:
    """`exist_ok` alone takes a folder that another run removes meanwhile for a file in the way."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        found = Path(error.filename)
        if found.is_file() or found.is_symlink():
            raise


def _flush(folder: Location) -> None:
    """After a power cut, a commit must not be found without the renames that came before it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _with_folders(objects: list[fs.FileInfo], top: str) -> list[fs.FileInfo]:
    """pyarrow lists a folder of Google's only if it has a marker object, which few have."""
    found = {entry.path: entry for entry in objects if entry.is_file}
    for entry in objects:
        folder = posixpath.dirname(entry.path) if entry.is_file else entry.path.rstrip("/")
        while len(folder) > len(top) and folder not in found:
            found[folder] = fs.FileInfo(folder, fs.FileType.Directory)
            folder = posixpath.dirname(folder)
    return list(found.values())


@dataclass(frozen=True, order=True)
class Location:
    """A path and the storage that it is on.

    `storage` is the start of its URI, such as "s3://{}", with a slot for the path's first part.
    It holds only text, so each process that receives one finds its own credentials.
    """

    path: str
    storage: str = ""
    options: str = ""

    @classmethod
    def of(cls, where: str | os.PathLike[str] | Location) -> Location:
        """Parse a URI, or a local path, which becomes absolute."""
        if isinstance(where, Location):
            return where
        text = os.fspath(where)
        if "://" not in text:
            return cls(os.path.normpath(Path(text).expanduser().absolute()))
        scheme, _, rest = text.partition("://")
        if scheme.lower() == "file":
            return cls.of(unquote(rest.removeprefix("localhost")))
        # A key may hold "#" and "?". Only `?name=value` at its end is the storage's options.
        rest, options = (*re.split(r"\?(?=\w+=[^?]*$)", rest, maxsplit=1), "")[:2]
        user = rest.partition("/")[0].rpartition("@")[0]
        if ":" in user or (user and scheme.lower() == "s3") or _SECRET_OPTION.search(options):
            raise InputError(
                f"{scheme}://…: credentials in a URI would be recorded with the run. "
                "Put them in the environment or in the storage's own configuration file."
            )
        path, storage = _split_uri(scheme.lower(), rest.rstrip("/"))
        return cls(path, storage, options)

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        first, slash, below = self.path.partition("/")
        uri = self.storage.replace(_BUCKET, first) + slash + below
        return f"{uri}?{self.options}" if self.options else uri

    def __truediv__(self, name: str) -> Location:
        return self.at(posixpath.join(self.path, name))

    def at(self, path: str) -> Location:
        """Another full path on the same storage."""
        return Location(path, self.storage, self.options)

    @property
    def is_local(self) -> bool:
        return not self.storage

    @property
    def filesystem(self) -> fs.FileSystem:
        if self.is_local:
            return _LOCAL
        return _connect(str(self.bucket))

    @property
    def bucket(self) -> Location:
        """The bucket or container that it is in, or else the root folder."""
        return self.at(self.path.partition("/")[0] or "/")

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

    def changed_ns(self) -> int | None:
        """A file's change time on a disk. Unlike its modification time, no copy can restore it."""
        with contextlib.suppress(FileNotFoundError):
            return Path(self.path).stat().st_ctime_ns if self.is_local else None
        return None

    def exists(self) -> bool:
        return bool(self.info().type != fs.FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self.info().type == fs.FileType.Directory)

    def entries(self, recursive: bool = False) -> list[fs.FileInfo]:
        """What the folder holds, in order of path; nothing if it does not exist."""
        is_flat = self.filesystem.type_name == "gcs"
        selector = fs.FileSelector(self.path, allow_not_found=True, recursive=recursive or is_flat)
        for looks_left in reversed(range(_LISTINGS)):
            try:
                found = self.filesystem.get_file_info(selector)
                break
            except FileNotFoundError:  # a folder came or went meanwhile
                if not recursive:
                    return []
                if not looks_left:
                    raise
        if is_flat:
            found = _with_folders(found, top := self.path.rstrip("/"))
            found = [each for each in found if recursive or posixpath.dirname(each.path) == top]
        return sorted(found, key=lambda entry: entry.path)

    def open(self) -> pa.NativeFile:
        """The file, seekable and in binary."""
        with denials():
            return self.filesystem.open_input_file(self.path)

    def read(self) -> bytes:
        with denials(), self.open() as file:
            return bytes(file.read())

    def probe(self) -> None:
        """Raise what reading the file would."""
        with denials(), self.open() as file:
            file.read(1)

    def read_if_present(self) -> bytes | None:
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
            buffer = pa.BufferOutputStream()  # a stream that is closed after an error keeps half
            yield buffer
            with ThreadPoolExecutor(1) as thread:  # which no signal interrupts, for the same reason
                thread.submit(self._upload, buffer.getvalue()).result()
            return
        with self.drafting() as draft, pa.OSFile(str(draft), "wb") as stream:
            yield stream

    def _upload(self, content: pa.Buffer) -> None:
        with self._uploading() as path, self.filesystem.open_output_stream(path, None) as stream:
            stream.write(content)

    @contextlib.contextmanager
    def _uploading(self) -> Iterator[str]:
        """The path to upload to. HDFS and Azure show a file from its first byte on."""
        if self.filesystem.type_name in _ATOMIC_WRITES:
            yield self.path
            return
        self._make_parent()
        yield (draft := self._draft()).path
        draft.move_to(self)

    def _draft(self) -> Location:
        return self.parent / f".{uuid.uuid4().hex}.draft"

    def _make_parent(self) -> None:
        if self.is_local:
            _make_folder(Path(self.parent.path))
        elif self.filesystem.type_name not in _ATOMIC_WRITES:
            self.filesystem.create_dir(self.parent.path)

    @contextlib.contextmanager
    def on_disk(self) -> Iterator[Path]:
        """For a library that reads only local files: this one, or a copy of it."""
        if self.is_local:
            yield Path(self.path)
            return
        with scratch_folder() as folder:
            fs.copy_files(self.path, f"{folder}/copy", source_filesystem=self.filesystem)
            yield Path(folder, "copy")

    @contextlib.contextmanager
    def drafting(self) -> Iterator[Path]:
        """`writing` for a file that is large, or written out of order: a local path to fill."""
        if not self.is_local:
            with scratch_folder() as folder:
                yield Path(folder, "draft")
                with self._uploading() as path:
                    fs.copy_files(f"{folder}/draft", path, destination_filesystem=self.filesystem)
            return
        self._make_parent()
        draft = Path(self._draft().path)
        try:
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written)
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)

    def write(self, content: bytes) -> None:
        with self.writing() as stream:
            stream.write(content)

    def move_to(self, target: Location) -> None:
        """One rename where the storage has it; object by object where it does not."""
        target._make_parent()
        if self.is_local:
            Path(self.path).rename(target.path)
            _flush(target.parent)
        elif self.is_folder():
            moves = {self.at(entry.path): target / entry.base_name for entry in self.entries()}
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(Location.move_to, moves, moves.values()))
        else:
            try:
                self.filesystem.move(self.path, target.path)
            except NotImplementedError:  # Azure, without a hierarchical namespace
                self.filesystem.copy_file(self.path, target.path)
                self.filesystem.delete_file(self.path)

    def exchange(self, other: Location) -> bool:
        """Trade the places of two folders on a disk in one step, even if one does not exist.
        False if the system cannot, as on NFS and macOS."""
        for source, target in ((self, other), (other, self)):
            if not target.exists():
                source.move_to(target)
                return True
        rename = getattr(ctypes.CDLL(None), "renameat2", None)
        first, second = os.fsencode(self.path), os.fsencode(other.path)
        return bool(rename and not rename(_AT_FDCWD, first, _AT_FDCWD, second, _RENAME_EXCHANGE))

    def link_to(self, target: Location) -> None:
        """Give the file a second name without moving its bytes: a hard link, or a copy that the
        server makes. Deleting either name leaves the other."""
        target._make_parent()
        if self.is_local:
            with contextlib.suppress(OSError):  # not every file system has links
                return os.link(self.path, target.path)
        return self.filesystem.copy_file(self.path, target.path)

    def remove(self) -> None:
        """Delete the file, or the folder and all that it holds, if it exists."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_folder():
                self.filesystem.delete_dir(self.path)
            else:
                self.filesystem.delete_file(self.path)
