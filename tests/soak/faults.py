"""A seeded deck of faults, dealt by the count of the pipeline's requests to its bucket.

So a kill falls between two steps of whatever is being written. The seed fixes the faults, their
order and their gaps; which process is at which step by then is up to the machine.
"""

import contextlib
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

STORAGE = {"503": 260, "500": 160, "400": 20, "cut": 190, "unanswered": 205}
PROCESSES = {"driver": 52, "worker": 50, "node": 10, "frozen": 8, "paused": 40, "broker": 5}
"""Of a thousand. A frozen worker stays so, and a paused one goes on after two seconds."""

_MEAN_GAP = 14
_DEATHS = 3
"""In one stage of one run. A fourth could have an innocent image rejected, as is documented."""


def deck(seed, count):
    """Each fault, with the number of requests before it. Every kind comes at least once."""
    chance, shares = random.Random(seed), STORAGE | PROCESSES
    kinds = [kind for kind, share in shares.items() for _ in range(share * count // 1000 or 1)]
    kinds += chance.choices(list(STORAGE), list(STORAGE.values()), k=max(count - len(kinds), 0))
    chance.shuffle(kinds)
    return [(kind, chance.randint(1, 2 * _MEAN_GAP)) for kind in kinds]


class Dealer:
    """`dealt` counts only the faults that found a victim. The others wait for one."""

    def __init__(self, seed, count, nodes):
        self.dealt, self.tonight, self.workers = Counter(), [], set()
        self._deck, self._chance = deck(seed, count), random.Random(seed)
        self._nodes, self._alive = nodes, [nodes.second, nodes.add()]
        self._waiting, self._deaths = [], Counter()
        self._driver, self._requests = None, 0
        self._turn, self._mender, self._mended = threading.Lock(), ThreadPoolExecutor(1), []

    @property
    def left(self):
        return len(self._deck) + len(self._waiting)

    @contextlib.contextmanager
    def disturbing(self, driver):
        self._driver, self._deaths, self.tonight = driver, Counter(), []
        try:
            yield
        finally:
            with self._turn:
                self._driver = None
            while self._mended:
                self._mended.pop().result()

    def spoil(self, request):
        with self._turn:
            if not self._driver:
                return None
            self._requests += 1
            if self._deck and self._requests >= self._deck[-1][1]:
                self._requests = 0
                self._waiting.append(self._deck.pop()[0])
            elif self._chance.random() > (0.2 if self._waiting else 0.02):
                return None  # a look at the processes costs more than a request
            busy = [] if self._waiting and STORAGE.keys() >= {*self._waiting} else self._busy()
            for kind in dict.fromkeys(self._waiting):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if victim := "the bucket" if kind in STORAGE else self._strike(kind, busy):
                        self._waiting.remove(kind)
                        self.dealt[kind] += 1
                        self.tonight.append((kind, victim, request.method, request.full_path))
                        return kind
            return None

    def _busy(self):
        """Each running task's name, node and process. Only this cluster's own are looked at."""
        found = []
        for node in [self._nodes.head, *self._alive]:
            for process in self._nodes.workers(node):
                with contextlib.suppress(psutil.Error):
                    title = " ".join(process.cmdline()).strip()
                    if title.startswith("ray::") and not title.endswith(("IDLE", "Agent", "kill")):
                        self.workers.add(process)
                        if process.status() != psutil.STATUS_STOPPED:
                            found.append((title, node, process))
        return found

    def _strike(self, kind, busy):
        if kind == "driver":
            self._driver.kill()
            self._driver = None
            return "the driver"
        victims = [
            (title, node, process)
            for title, node, process in busy
            if ("Broker" in title) == (kind == "broker") and self._deaths[title] < _DEATHS
        ]
        if not victims:
            return None
        title, node, process = self._chance.choice(victims)
        self._deaths[title] += kind != "paused"
        if kind == "node":
            self._alive.remove(node)
            self._nodes.kill(node)
            self._mended.append(self._mender.submit(lambda: self._alive.append(self._nodes.add())))
        elif kind in ("frozen", "paused"):
            process.suspend()
            if kind == "paused":
                threading.Timer(2, _resume, [process]).start()
        else:
            process.kill()
        return title


def _resume(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()
