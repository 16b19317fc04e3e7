"""Writes that the worker's main process owes, kept and tried again until they succeed."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from celery_retrykit.jobs.kit import Kit
from celery_retrykit.log import warn_rarely
from celery_retrykit.worker.ticker import Ticker

_RETRY_AFTER = 1.0
_IDLE = 60.0


@dataclass(eq=False)
class Errand:
    write: Callable[[], object]
    #: Acknowledges `message`, which stays with the broker until then.
    then: Callable[[], object] = lambda: None
    message: Any = None
    due: float = 0.0


class Courier:
    def __init__(self, kit: Kit) -> None:
        self.kit = kit
        self.ticker = Ticker(kit, {"owed writes": self._tick})
        self._errands: deque[Errand] = deque()

    def run(self, errand: Errand) -> None:
        """Do it now, unless others are waiting out an outage; if it fails, keep it."""
        if self._errands:
            self.keep(errand)
            return
        try:
            if not self._try(errand):
                self.keep(errand, _RETRY_AFTER)
        finally:
            if self.kit.database:
                self.kit.database.closer()()  # this thread forks

    def keep(self, errand: Errand, delay: float = 0.0) -> None:
        errand.due = time.monotonic() + delay
        self._errands.append(errand)
        self.ticker.wake()

    def messages(self) -> list[Any]:
        return [errand.message for errand in self._errands.copy() if errand.message is not None]

    def _tick(self) -> float:
        for errand in self._errands.copy():
            if errand.due > time.monotonic():
                continue
            done = _was_taken_back(errand.message) or self._try(errand)
            if not done:
                self._errands.append(errand)  # one that can never succeed must not stay in front
            self._errands.remove(errand)
            if not done:
                self.ticker.close_database()
                errand.due = time.monotonic() + _RETRY_AFTER
                return _RETRY_AFTER
        self.ticker.close_database()  # errands are rare
        return min((errand.due - time.monotonic() for errand in self._errands.copy()), default=_IDLE)

    def _try(self, errand: Errand) -> bool:
        try:
            errand.write()
        except Exception as error:
            warn_rarely("Cannot write a job anywhere; this worker keeps it until it can", error)
            return False
        try:
            errand.then()
        except Exception as error:
            warn_rarely("Cannot acknowledge a message, so its job may run twice", error)
        return True


def _was_taken_back(message: Any) -> bool:
    """RabbitMQ delivers again all that a closed channel held, so a write for it would double the job."""
    return message is not None and getattr(message.channel, "is_open", True) is False
