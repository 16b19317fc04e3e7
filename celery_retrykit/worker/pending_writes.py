"""Writes of the worker's main process that have failed. They are kept, and tried again until they succeed."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from celery_retrykit.log import warn_rarely
from celery_retrykit.runtime import Runtime

_RETRY_AFTER = 1.0
_IDLE = 60.0


@dataclass(eq=False)
class PendingWrite:
    write: Callable[[], object]
    #: Acknowledges `message`, which stays with the broker until then.
    then: Callable[[], object] = lambda: None
    message: Any = None
    due: float = 0.0
    #: If the broker takes the message back, its job runs again, and the write is not needed.
    comes_back: bool = True


class PendingWrites:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._trying = threading.Lock()
        self._writes: deque[PendingWrite] = deque()

    def run(self, pending: PendingWrite) -> None:
        """Do it now, unless others are waiting out an outage; if it fails, keep it."""
        if self._writes:
            self.keep(pending)
        elif not self._try(pending):
            self.keep(pending, _RETRY_AFTER)

    def keep(self, pending: PendingWrite, delay: float = 0.0) -> None:
        pending.due = time.monotonic() + delay
        self._writes.append(pending)
        self.runtime.wake(self)

    def messages(self) -> list[Any]:
        return [pending.message for pending in self._writes.copy() if pending.message is not None]

    def try_all(self) -> None:
        """At shutdown. What fails now is left to the broker, or to the job's start mark."""
        if not self._trying.locked():  # or else the duty's thread hangs in a write
            for pending in self._writes.copy():
                pending.due = 0
            self.try_due()

    def try_due(self) -> float:
        """A duty."""
        with self._trying:
            return self._try_due()

    def _try_due(self) -> float:
        for pending in self._writes.copy():
            if pending.due > time.monotonic():
                continue
            done = (pending.comes_back and _was_taken_back(pending.message)) or self._try(pending)
            if not done:
                self._writes.append(pending)  # to the back, so that it cannot block the others
            self._writes.remove(pending)
            if not done:
                pending.due = time.monotonic() + _RETRY_AFTER
                return _RETRY_AFTER
        return min((pending.due - time.monotonic() for pending in self._writes.copy()), default=_IDLE)

    def _try(self, pending: PendingWrite) -> bool:
        try:
            pending.write()
        except Exception as error:
            warn_rarely("Cannot write a job anywhere; this worker keeps it until it can", error)
            return False
        try:
            pending.then()
        except Exception as error:
            warn_rarely("Cannot acknowledge a message, so its job may run twice", error)
        return True


def _was_taken_back(message: Any) -> bool:
    """RabbitMQ delivers again all that a closed channel held, so a write for it would double the job."""
    return message is not None and getattr(message.channel, "is_open", True) is False
