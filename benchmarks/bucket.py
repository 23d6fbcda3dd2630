"""A folder served as a read-only S3 bucket on loopback, with a set latency, counting its traffic.

moto answers only a few hundred requests a second, which would hide a reader's own speed.
"""

import asyncio
import contextlib
import multiprocessing
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

KEYS = {"AWS_ACCESS_KEY_ID": "any", "AWS_SECRET_ACCESS_KEY": "any", "AWS_REGION": "us-east-1"}
_MODIFIED = "Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n"


@dataclass(frozen=True)
class Bucket:
    port: int
    counts: Any

    def uri(self, path: str) -> str:
        options = f"endpoint_override=127.0.0.1:{self.port}&scheme=http&region=us-east-1"
        return f"s3://bucket/{path}?{options}"

    def traffic(self) -> tuple[int, int]:
        """The requests, and the bytes sent, since this was last asked."""
        requests, sent = self.counts
        self.counts[:] = [0, 0]
        return requests, sent


def _listing(folder: Path, prefix: str) -> bytes:
    files = (file for file in sorted((folder / prefix).rglob("*")) if file.is_file())
    objects = "".join(
        f"<Contents><Key>{escape(str(file.relative_to(folder)))}</Key><Size>{file.stat().st_size}"
        "</Size><LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
        for file in files
    )
    count = objects.count("<Key>")
    return f"<ListBucketResult><KeyCount>{count}</KeyCount>{objects}</ListBucketResult>".encode()


def _answer(folder: Path, request: str) -> bytes:
    method, target = request.split()[:2]
    url = urlsplit(target)
    key = unquote(url.path).removeprefix("/bucket").lstrip("/")
    status, headers, body = "200 OK", _MODIFIED, b""
    if not key:
        body = _listing(folder, parse_qs(url.query).get("prefix", [""])[0])
    elif not (folder / key).is_file():
        status = "404 Not Found"
    elif method == "HEAD":
        length = (folder / key).stat().st_size
        return f"HTTP/1.1 {status}\r\n{headers}Content-Length: {length}\r\n\r\n".encode()
    else:
        first, last = map(int, re.findall(r"(?i)range: bytes=(\d+)-(\d+)", request)[0])
        with (folder / key).open("rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first)
        status = "206 Partial Content" if body else "416 Range Not Satisfiable"
    head = f"HTTP/1.1 {status}\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
    return head.encode() + (b"" if method == "HEAD" else body)


def _serve(folder: Path, listener: socket.socket, latency: float, counts: Any) -> None:
    async def talk(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            while request := await reader.readuntil(b"\r\n\r\n"):
                await asyncio.sleep(latency)
                answer = _answer(folder, request.decode())
                counts[0], counts[1] = counts[0] + 1, counts[1] + len(answer)
                writer.write(answer)
                await writer.drain()

    async def serve() -> None:
        await (await asyncio.start_server(talk, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(serve())


@contextlib.contextmanager
def served(folder: Path, latency: float = 0.0) -> Iterator[Bucket]:
    spawn = multiprocessing.get_context("spawn")
    counts = spawn.Array("q", 2, lock=False)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        server = spawn.Process(target=_serve, args=(folder, listener, latency, counts), daemon=True)
        server.start()
        try:
            yield Bucket(listener.getsockname()[1], counts)
        finally:
            server.kill()
            server.join()
