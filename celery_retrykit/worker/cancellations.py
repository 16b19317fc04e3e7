"""The tracked jobs that were cancelled or erased while their messages were on the broker."""

import time
from itertools import takewhile

from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.tracked import record_key
from celery_retrykit.stores.tracked_search import CANCELLED_FOR, LATEST_COMMIT

READ_EVERY = 2.0


class Cancellations:
    """A worker has them all in memory, so a job costs no round trip."""

    def __init__(self, runtime: Runtime) -> None:
        assert runtime.database
        self.store, self.environment = runtime.database.tracked_search, runtime.scope.environment
        #: By a record's key, oldest first: the last sequence number that must not run, and when that was asked for.
        self._cancelled: dict[str, tuple[int, float]] = {}
        self._newest = self._newest_seen_at = self._read_at = 0.0

    def start(self) -> None:
        """Before the first message."""
        try:
            self.read()
        except Exception as error:  # the worker starts all the same, and its duty goes on trying
            report_failure(
                "Cannot read which jobs were cancelled, so they may run until this worker can", error
            )

    def read(self) -> None:
        """For a while, each read goes back before the newest that it knows, for a transaction that commits late."""
        began, newest = time.monotonic(), self._newest
        overlap = LATEST_COMMIT if self._read_at - self._newest_seen_at < LATEST_COMMIT else 0
        for key, sequence, at in self.store.cancelled_since(newest - overlap):
            self._cancelled[key] = max((sequence, at), self._cancelled.get(key, (0, 0.0)))
            newest = max(newest, at)
        if newest > self._newest:
            self._newest, self._newest_seen_at = newest, time.monotonic()
            self._forget_before(newest - CANCELLED_FOR)
        self._read_at = began

    def has(self, task_id: str, sequence: int) -> bool:
        if not (self._cancelled and sequence):
            return False
        return sequence <= self._cancelled.get(record_key(task_id, self.environment), (0,))[0]

    def _forget_before(self, moment: float) -> None:
        for key in list(takewhile(lambda key: self._cancelled[key][1] < moment, self._cancelled)):
            del self._cancelled[key]
