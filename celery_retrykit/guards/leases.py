"""Keeping the permits of running jobs, and giving back those that Redis was not there to take."""

import os
import threading
import time
from collections.abc import Callable

from celery_retrykit.guards.script import LEASE
from celery_retrykit.log import warn_rarely

Call = Callable[[], object]


class _LeaseKeeper:
    """One thread in each process that runs guarded jobs, for as long as it has anything to do."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._renewing = threading.Lock()
        self._renewals: set[Call] = set()
        self._owed: list[Call] = []
        self._is_running = False

    def keep(self, renew: Call) -> None:
        with self._lock:
            self._renewals.add(renew)
            self._start()

    def drop(self, renew: Call) -> None:
        """Returns once no renewal is under way, which could bring back a permit after its release."""
        with self._renewing, self._lock:
            self._renewals.discard(renew)

    def owe(self, step: Call) -> None:
        with self._lock:
            self._owed.append(step)
            self._start()

    def _start(self) -> None:
        if not self._is_running:
            self._is_running = True
            threading.Thread(target=self._loop, name="retrykit-leases", daemon=True).start()

    def _loop(self) -> None:
        pause = LEASE / 4
        while True:
            time.sleep(pause)
            with self._lock:
                if not (self._renewals or self._owed):
                    self._is_running = False
                    return
            try:
                self._catch_up()
                pause = LEASE / 4
            except Exception as error:
                warn_rarely("Cannot reach Redis to keep or give back a guard's permit", error)
                pause = 0.25

    def _catch_up(self) -> None:
        for renew in self._renewals.copy():
            with self._renewing:
                if renew in self._renewals:
                    renew()
        while self._owed:
            self._owed[0]()
            del self._owed[0]


keeper = _LeaseKeeper()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=keeper.reset)
