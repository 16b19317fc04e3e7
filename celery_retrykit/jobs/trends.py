"""Counting for the trends. No job depends on it."""

import threading
from collections import Counter

from celery_retrykit.log import warn_rarely
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.trends import GIVE_UP, Point, this_hour
from celery_retrykit.text import one_line

_FLUSH_EVERY = 2.0


def count_give_up(runtime: Runtime, task_name: str) -> None:
    """Of a job that has just got its row."""
    try:
        if runtime.trends:
            runtime.trends.add({Point(this_hour(), task_name, GIVE_UP): 1})
    except Exception as error:
        warn_rarely("Cannot count a failure for the trends", error)


class TrendCounter:
    """A worker's main process gathers its children's counts, and writes them in bulk."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._lock = threading.Lock()
        self._counts: Counter[Point] = Counter()

    def count(self, task_name: str, kind: int) -> None:
        with self._lock:
            self._counts[Point(this_hour(), task_name, kind)] += 1

    def flush(self) -> float:
        with self._lock:
            counts = self._counts.copy()
        if counts and self.runtime.trends:
            self.runtime.trends.add({p._replace(task=one_line(p.task, 255)): n for p, n in counts.items()})
        with self._lock:
            self._counts -= counts
        return _FLUSH_EVERY
