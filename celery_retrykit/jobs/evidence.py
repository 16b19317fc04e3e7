"""Signs that a cause has gone: for a policy with `auto_requeue`, when a job of each task and part last succeeded."""

import time
from collections import OrderedDict

from celery_retrykit.capture import digest
from celery_retrykit.log import warn_rarely
from celery_retrykit.runtime import Runtime

_KEPT_FOR = 3600.0
#: A process notes no more than one success of a task and part in this many seconds.
_EVERY = 1.0
_noted: OrderedDict[str, float] = OrderedDict()


def _mark(runtime: Runtime, task_name: str, label: str) -> str:
    return f"succeeded:{digest(task_name, label)}{runtime.scope.suffix}"


def note_success(runtime: Runtime, task_name: str, label: str) -> None:
    mark, now = _mark(runtime, task_name, label), time.time()
    if now - _noted.get(mark, 0) < _EVERY or runtime.counters is None:
        return
    _noted[mark] = now
    if len(_noted) > 10_000:
        _noted.popitem(last=False)
    try:
        runtime.counters.put([mark], int(now * 1000), _KEPT_FOR)
    except Exception as error:
        warn_rarely("Cannot note a success, by which failed jobs would be requeued", error)


def last_success(runtime: Runtime, task_name: str, label: str) -> float:
    return ((runtime.counters and runtime.counters.read(_mark(runtime, task_name, label))) or 0) / 1000
