"""Run an iterator in a thread of its own, a bounded way ahead of its reader."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_END = object()


def prefetched(
    items: Iterable[_Item], budget: float, weight: Callable[[_Item], float] = lambda item: 1
) -> Generator[_Item, None, None]:
    """The same items. No more are taken while those that wait weigh `budget` or more.

    An error of the iterator is raised here, in its turn.
    """
    ready: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room = threading.Condition()
    waiting, is_closed = 0.0, False

    def produce() -> None:
        nonlocal waiting
        try:
            for item in items:
                with room:
                    waiting += weight(item)
                    ready.put((item, None))
                    room.wait_for(lambda: waiting < budget or is_closed)  # noqa: B023
                if is_closed:
                    break
            ready.put((_END, None))
        except BaseException as error:
            ready.put((_END, error))

    threading.Thread(target=produce, daemon=True).start()
    try:
        while True:
            item, error = ready.get()
            if error:
                raise error
            if item is _END:
                return
            with room:
                waiting -= weight(item)
                room.notify()
            yield item
    finally:
        with room:
            is_closed = True
            room.notify()
