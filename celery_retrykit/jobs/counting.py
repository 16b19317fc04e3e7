"""Counting retries, late successes and give-ups. Every chart and report is made of these events.

No job depends on a count. A worker gathers its events in a buffer, so that a retry costs no query. A give-up that has
a row is counted once the row is stored, since any process may store one, and only the row knows its cause.
"""

import threading
from collections import Counter

from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row
from celery_retrykit.stores.trends import GIVE_UP, Event, this_minute
from celery_retrykit.text import one_line

FLUSH_EVERY = 2.0


def count_give_up(runtime: Runtime, row: Row) -> None:
    def count() -> None:
        try:
            if runtime.trends:
                runtime.trends.add({Event(this_minute(), row.task_name, GIVE_UP, row.fingerprint): 1})
        except Exception as error:  # the row is stored, and must not be written again
            report_failure(
                "Cannot count a job that has given up, so the charts miss it. It has its row", error
            )

    runtime.need_failures().after_commit(count)  # a caller's transaction must not hold the counts' locks


class EventBuffer:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._lock = threading.Lock()
        self._events: Counter[Event] = Counter()

    def count(self, task_name: str, kind: int) -> None:
        with self._lock:
            self._events[Event(this_minute(), task_name, kind)] += 1

    def flush(self) -> None:
        """A duty. If the store is down, the events stay."""
        with self._lock:
            events = self._events.copy()
        if events and self.runtime.trends:
            self.runtime.trends.add({e._replace(task=one_line(e.task, 255)): n for e, n in events.items()})
        with self._lock:
            self._events -= events
