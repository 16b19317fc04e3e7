"""A process says that it is alive, and watches for the others' deaths.

A worker is dead when its heartbeat has stopped and its connection is gone. A killed process loses its connections at
once. One that is frozen, or busy in C code, keeps them. No clocks are compared: a heartbeat is a count, and each
watcher measures for itself how long a count has stood still.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from celery_retrykit.log import warn_rarely
from celery_retrykit.outages import is_outage
from celery_retrykit.stores.scope import Scope
from celery_retrykit.stores.starts import Workers

EVERY = 2.0
#: After a server's restart, this gives the live workers time to connect again.
DEAD_AFTER = 10.0
#: The connection of a machine that has lost its power can stay open for hours.
DEAD_THOUGH_CONNECTED_AFTER = 3600.0
#: In a larger fleet the followers leave the watching to the leader, or its cost would grow with the square.
_ALL_WATCH_UP_TO = 10


def new_worker_number() -> int:
    return secrets.randbits(52)


def worker_name(number: int, scope: Scope) -> str:
    return f"{number}{scope.suffix}"


def shows_connections(workers: Workers) -> bool:
    """Whether the server lets a worker hold its connection, and tells the others of it."""
    name, connected = str(new_worker_number()), set()
    with _unless_refused():
        workers.connect(name)
        connected = workers.connected([name])
        workers.forget(name)
    return name in connected


class Heartbeat:
    """A duty. `clear_up` is called with a dead worker's name until it says that nothing is left."""

    def __init__(
        self,
        workers: Workers,
        name: str,
        scope: Scope,
        clear_up: Callable[[str], bool],
        is_following: Callable[[], bool] = lambda: False,
    ) -> None:
        self.workers, self.name, self.scope, self.clear_up = workers, name, scope, clear_up
        self.is_following = is_following
        self._is_connected = False
        self._counts: dict[str, int] = {}
        #: For each worker whose count stands still: since when, and since when it has had no connection either.
        self._silent_since: dict[str, float] = {}
        self._gone_since: dict[str, float] = {}

    def __call__(self) -> float:
        try:
            if self._is_connected and len(self._counts) > _ALL_WATCH_UP_TO and self.is_following():
                self._only_beat()
                return EVERY
            now = self.look()
        except Exception:
            self._silent_since, self._gone_since = {}, {}  # the others may not reach the server either
            raise
        pause = EVERY
        for worker, since in self._silent_since.items():
            is_gone = worker in self._gone_since and now - self._gone_since[worker] >= DEAD_AFTER
            if (is_gone or now - since >= DEAD_THOUGH_CONNECTED_AFTER) and self.scope.owns_name(worker):
                if self.clear_up(worker):
                    self.workers.forget(worker)
                else:
                    pause = EVERY / 10
        return pause

    def look(self) -> float:
        """Beat, and note who else has. Returns the time of this look."""
        if not self._is_connected:
            self._connect()
        counts, now = self.workers.beat(self.name), time.monotonic()
        silent = [worker for worker, count in counts.items() if self._counts.get(worker) == count]
        connected = self._connected_among([self.name, *silent])
        self._counts, self._is_connected = counts, self.name in connected
        self._silent_since = {worker: self._silent_since.get(worker, now) for worker in silent}
        # If the server does not see this process's own connection, it says nothing about the others'.
        gone = set(silent) - connected if self._is_connected else ()
        self._gone_since = {worker: self._gone_since.get(worker, now) for worker in gone}
        return now

    def _only_beat(self) -> None:
        self.workers.beat_without_looking(self.name)
        self._is_connected, self._gone_since = bool(self._connected_among([self.name])), {}
        if not self._is_connected:
            self._connect()

    def is_at_work(self, worker: str, patience: float) -> bool:
        """As of the last look: it is connected, and has not been silent for longer than these seconds."""
        now = time.monotonic()
        is_heard = now - self._silent_since.get(worker, now) < max(patience, DEAD_AFTER)
        return worker in self._counts and worker not in self._gone_since and is_heard

    def _connect(self) -> None:
        with _unless_refused():
            self.workers.connect(self.name)

    def _connected_among(self, workers: list[str]) -> set[str]:
        with _unless_refused():
            return self.workers.connected(workers)
        return set()


@contextmanager
def _unless_refused() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_outage(error):
            raise
        warn_rarely("Cannot see which workers are connected, so a death is noticed only after an hour", error)
