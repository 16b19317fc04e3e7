"""Whether a server answers. Once a call to it has hung, the next ones fail at once, until it answers a ping."""

import os
import threading
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from celery_retrykit.log import error_line
from celery_retrykit.outages import is_outage, under_way
from celery_retrykit.outages.reporting import blame, report_answer, report_outage

P = ParamSpec("P")
T = TypeVar("T")

#: The seconds for which a call to a store may hang.
DEADLINE = 2.0
#: A failure that comes sooner, such as a refused connection, costs its caller nothing. No call is skipped for it.
_SLOW = 0.5
#: A ping can hang for good on a dead connection. Another starts after this long, and after twice that, and so on.
_PING_AGAIN = 30.0
#: Pinging stops once nobody has wanted the server for this long.
_FORGET_AFTER = 30.0


class NotAnswering(ConnectionError):
    """A call was given up, or not made, because the server hangs."""


class Health:
    def __init__(self, name: str, ping: Callable[[], object], server: str = "") -> None:
        """`server` is given if `name` is only a part of one, such as a table."""
        self.name, self.ping, self.server = name, ping, server or name
        #: The error with which a call hung, for as long as the server has not answered since.
        self._trouble: str | None = None
        self._pid, self._pings, self._next_ping, self._last_wanted = os.getpid(), 0, 0.0, 0.0

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        started, trouble = time.monotonic(), self._trouble
        try:
            if trouble:
                self._keep_pinging()
                raise NotAnswering(f"{self.name} is not answering ({trouble})")
            answer = function(*args, **kwargs)
        except Exception as error:
            blame(self.server, error)
            if not trouble and _has_hung(error, started):
                report_outage(error, f"Cannot get an answer from {self.name}; it is skipped until it answers")
                self._trouble = error_line(error)
                self._pid, self._pings, self._next_ping = os.getpid(), 0, 0.0
                self._keep_pinging()
            raise
        report_answer(self.server)
        return answer

    def _keep_pinging(self) -> None:
        now = self._last_wanted = time.monotonic()
        if self._pid != os.getpid():
            # A child inherits what its parent knows. Each short-lived one would leave a hung connection behind.
            self._pid, self._pings, self._next_ping = os.getpid(), 0, now + DEADLINE
        if now >= self._next_ping:
            self._pings, self._next_ping = self._pings + 1, now + _PING_AGAIN * 2**self._pings
            threading.Thread(
                target=self._ping, args=(self._pings,), name="retrykit: ping", daemon=True
            ).start()

    def _ping(self, number: int) -> None:
        while (started := time.monotonic()) - self._last_wanted < _FORGET_AFTER:
            try:
                with under_way.call():
                    self.ping()
                break
            except Exception as error:
                if not _has_hung(error, started):
                    break
            if number != self._pings:
                return
        self._trouble = None


def _has_hung(error: Exception, started: float) -> bool:
    return isinstance(error, NotAnswering) or (time.monotonic() - started > _SLOW and is_outage(error))
