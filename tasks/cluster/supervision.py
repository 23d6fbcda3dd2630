"""What the driver tells the process that watches it, if one does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

supervisor: ContextVar[Callable[[str, object], None]] = ContextVar(
    "supervisor", default=lambda topic, news: None
)


@contextlib.contextmanager
def time_limited(what: str) -> Iterator[None]:
    """For a user's code, which can be busy for ever. The block has `shard_timeout` to end."""
    supervisor.get()("limit", what)
    try:
        yield
    finally:
        supervisor.get()("limit", None)
