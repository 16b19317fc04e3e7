"""Background threads in a worker's main process, which forks while they run."""

import os
import threading
from collections.abc import Callable

from celery_retrykit.jobs.dispatcher import Duty
from celery_retrykit.jobs.kit import Kit
from celery_retrykit.log import warn_rarely

_AFTER_ERROR = 1.0
#: How long a fork, or a shutdown, waits for a tick that hangs.
_PATIENCE = 5.0

_running: list["Ticker"] = []
_paused: list["Ticker"] = []


class Ticker:
    """Calls a duty until it is stopped. A thread, since the worker's timer stands still during a solo task."""

    def __init__(self, kit: Kit, name: str, duty: Duty) -> None:
        self.kit, self.name, self.duty = kit, name, duty
        self.lock = threading.Lock()
        self.close_database: Callable[[], None] = lambda: None
        self._wake = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._loop, name=f"retrykit-{name}", daemon=True)

    def start(self) -> None:
        _running.append(self)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self in _running

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        if self.is_running:
            self._stopped = True
            self._wake.set()
            self._thread.join(_PATIENCE)
            _running.remove(self)

    def _loop(self) -> None:
        with self.lock:
            if self.kit.database:
                self.close_database = self.kit.database.closer()
        while not self._stopped:
            self._wake.clear()
            with self.lock:
                try:
                    pause = self.duty()
                except Exception as error:
                    warn_rarely(f"The background work '{self.name}' failed, and is tried each second", error)
                    self.close_database()
                    pause = _AFTER_ERROR
            if not self._stopped:
                self._wake.wait(max(pause, 0.001))  # long enough for a fork to take the lock
        self.close_database()


def _pause() -> None:
    """A child must inherit no lock that a tick holds, and no open database connection."""
    for ticker in list(_running):
        if ticker.lock.acquire(timeout=_PATIENCE):
            _paused.append(ticker)
            ticker.close_database()


def _resume() -> None:
    while _paused:
        _paused.pop().lock.release()


def _forget() -> None:
    _paused.clear()
    _running.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_forget)
