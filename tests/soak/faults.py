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

STORAGE = {"503": 249, "500": 155, "400": 20, "cut": 185, "unanswered": 198}
PROCESSES = {"driver": 32, "supervisor": 20, "worker": 50, "node": 10, "frozen": 8, "paused": 40}
PROCESSES |= {"broker": 5}
"""Of a thousand. A frozen worker stays so, and a paused one goes on after two seconds."""
STAGED = dict.fromkeys(
    ("folder", "hang on trial", "hang on workers", "deadline", "scheduler", "power cut"), 4
)
"""Each has a run to itself, after the night in which its turn came."""
SLOW = {"head": 4} | STAGED
"""A soak of fewer than 250 faults goes without these."""

_MEAN_GAP = 14
_DEATHS = 3
"""In one stage of one run. A fourth could have an innocent image rejected, as is documented."""


def deck(seed, count):
    """Each fault, with the number of requests before it. Every quick kind comes at least once."""
    chance, shares = random.Random(seed), STORAGE | PROCESSES
    kinds = [kind for kind, share in shares.items() for _ in range(share * count // 1000 or 1)]
    kinds += [kind for kind, share in SLOW.items() for _ in range(share * count // 1000)]
    kinds += chance.choices(list(STORAGE), list(STORAGE.values()), k=max(count - len(kinds), 0))
    chance.shuffle(kinds)
    return [(kind, chance.randint(1, 2 * _MEAN_GAP)) for kind in kinds]


class Dealer:
    """`dealt` counts only the faults that found a victim. The others wait for one."""

    def __init__(self, seed, count, start_ray):
        self.dealt, self.tonight, self.workers = Counter(), [], set()
        self._deck, self._chance = deck(seed, count), random.Random(seed)
        self._start_ray, self._waiting, self._staged, self._deaths = start_ray, [], [], Counter()
        self._new_cluster()
        self._command, self._requests = None, 0
        self._turn, self._mender, self._mended = threading.Lock(), ThreadPoolExecutor(1), []

    def _new_cluster(self):
        self.nodes, self._has_head = self._start_ray(), True
        self._alive = [self.nodes.second, self.nodes.add()]

    @property
    def left(self):
        return len(self._deck) + len(self._waiting) + len(self._staged)

    def staged(self):
        while self._staged:
            self.dealt[self._staged[0]] += 1
            yield self._staged.pop(0)

    @contextlib.contextmanager
    def disturbing(self, command):
        self._command, self._deaths, self.tonight = command, Counter(), []
        try:
            yield
        finally:
            with self._turn:
                self._command = None
            while self._mended:
                self._mended.pop().result()
            if not self._has_head:
                self.nodes.close()
                self._new_cluster()

    def spoil(self, request):
        with self._turn:
            if not self._command:
                return None
            self._requests += 1
            if self._deck and self._requests >= self._deck[-1][1]:
                self._requests = 0
                kind = self._deck.pop()[0]
                (self._staged if kind in STAGED else self._waiting).append(kind)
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
        for node in [self.nodes.head, *self._alive] if self._has_head else ():
            for process in self.nodes.workers(node):
                with contextlib.suppress(psutil.Error):
                    title = " ".join(process.cmdline()).strip()
                    if title.startswith("ray::") and not title.endswith(("IDLE", "Agent", "kill")):
                        self.workers.add(process)
                        if process.status() != psutil.STATUS_STOPPED:
                            found.append((title, node, process))
        return found

    def _strike(self, kind, busy):
        if kind == "supervisor":
            self._command.kill()
            self._command = None
            return "the supervisor"
        if kind == "driver":
            drivers = psutil.Process(self._command.pid).children()
            for driver in drivers:
                driver.kill()
            return drivers and "the driver"
        if kind == "head":
            if not any("Broker" not in title for title, *_ in busy):
                return None
            if not all(mending.done() for mending in self._mended):
                return None
            self._has_head = False
            self.nodes.head.all_processes["gcs_server"][0].process.kill()
            return "the head"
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
            self.nodes.kill(node)
            self._mended.append(self._mender.submit(lambda: self._alive.append(self.nodes.add())))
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
