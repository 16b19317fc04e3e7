"""Telling an outage from any other error that arises while Celery reports a result.

Celery gives no sign of how far it came, so this reads the names of its functions in the traceback.
"""

import traceback
from typing import Any

from celery import Task
from celery.exceptions import BackendError
from kombu.exceptions import OperationalError

from celery_retrykit.execution.outcomes import Outage

_REPORTING = {"store_result", "mark_as_done", "mark_as_failure"}


def classify(error: BaseException, task: Task, request: dict[str, Any], reported: bool) -> Outage | None:
    """`reported` says that Celery then managed to report `error` as the job's failure."""
    if reported and (request.get("errbacks") or request.get("chord")):
        return None  # they have been told of a failure, and cannot be told otherwise
    functions = _functions(error)
    if "_call_task_errbacks" in functions or not functions & _REPORTING:
        is_outage = isinstance(error, OperationalError) and "before_start" not in functions  # a publish
    else:
        is_outage = is_backend_outage(error, task)
    # Celery sends a chain's next step before it stores the result, so it did if any of these errors is from there.
    next_steps_sent = "mark_as_done" in functions
    link = error
    for _ in range(20):
        link = link.__context__ or link
        next_steps_sent |= "mark_as_done" in _functions(link)
    return Outage(next_steps_sent, is_doubtful=reported) if is_outage else None


def is_backend_outage(error: BaseException, task: Task) -> bool:
    kinds = (OSError, BackendError, *getattr(task.backend, "connection_errors", ()))
    return isinstance(error, kinds) or type(error).__name__ in ("OperationalError", "InterfaceError")


def _functions(error: BaseException) -> set[str]:
    return {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
