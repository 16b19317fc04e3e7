"""Background threads in a worker's main process, which forks while they run."""

import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from celery_retrykit.log import warn_rarely
from celery_retrykit.runtime import Runtime

#: Does a bounded piece of work, and returns the seconds until it should be called again.
Duty = Callable[[], float]

_AFTER_ERROR = 1.0
#: A tick that has taken this long is waiting for a server. It holds no lock that a child could need.
_HUNG_AFTER = 1.0
#: How long a shutdown waits for all the ticks that are under way.
_STOP_WITHIN = 3.0

_running: list["Ticker"] = []
_paused: list["Ticker"] = []


class Ticker:
    """Calls its duties until it is stopped. A thread, since the worker's timer stands still during a solo task."""

    def __init__(self, runtime: Runtime, duties: dict[str, Duty]) -> None:
        self.runtime, self.duties = runtime, duties
        self.lock = threading.Lock()
        self.close_database: Callable[[], None] = lambda: None
        # Not an Event, since a child may have work for its parent's thread.
        self._bell, self._button = socket.socketpair()
        self._button.setblocking(False)
        self._stopped = False
        self._tick_began = 0.0
        self._thread = threading.Thread(target=self._loop, name=f"retrykit: {', '.join(duties)}", daemon=True)

    def start(self) -> None:
        _running.append(self)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self in _running

    def wake(self) -> None:
        """Make every duty due now."""
        with suppress(OSError):  # it is full of calls, or has stopped
            self._button.send(b".")

    def _loop(self) -> None:
        with self.lock:
            if self.runtime.database:
                self.close_database = self.runtime.database.closer()
        due = dict.fromkeys(self.duties, 0.0)
        while not self._stopped:
            name = min(due, key=due.__getitem__)
            pause = self._call(name)
            due[name] = time.monotonic() + pause
            time.sleep(0.001)  # so that a fork can take the lock
            if self._is_woken_before(min(due.values())):
                due = {name: min(at, time.monotonic()) for name, at in due.items()}
        self.close_database()
        self._bell.close()
        self._button.close()

    def _is_woken_before(self, moment: float) -> bool:
        self._bell.settimeout(max(moment - time.monotonic(), 0))
        try:
            return self._stopped or bool(self._bell.recv(65536))
        except (TimeoutError, BlockingIOError):
            return False

    def _call(self, name: str) -> float:
        with self.lock:
            self._tick_began = time.monotonic()
            try:
                return self.duties[name]()
            except Exception as error:
                warn_rarely(f"Cannot do the background work on {name}; it is tried each second", error)
                self.close_database()
                return _AFTER_ERROR


def stop(tickers: list[Ticker]) -> None:
    running, deadline = [ticker for ticker in tickers if ticker.is_running], time.monotonic() + _STOP_WITHIN
    for ticker in running:
        ticker._stopped = True
        ticker.wake()
    for ticker in running:
        ticker._thread.join(max(deadline - time.monotonic(), 0))
        _running.remove(ticker)


def _pause() -> None:
    """A child must inherit no lock that a tick holds, and no open database connection."""
    for ticker in list(_running):
        if ticker.lock.acquire(timeout=max(ticker._tick_began + _HUNG_AFTER - time.monotonic(), 0.005)):
            _paused.append(ticker)
            ticker.close_database()
    for database in {ticker.runtime.database for ticker in _running if ticker.runtime.database}:
        database.before_fork()


def _resume() -> None:
    while _paused:
        _paused.pop().lock.release()


def _forget() -> None:
    _paused.clear()
    _running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_forget)
