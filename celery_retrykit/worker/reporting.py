"""Telling an outage from any other error that arises while Celery reports a result.

Celery gives no sign of how far it came, so this reads the names of its functions in the traceback.
"""

import traceback
from typing import Any

from celery import Task
from celery.backends.redis import RedisBackend
from celery.exceptions import BackendError
from kombu.exceptions import OperationalError
from redis import ResponseError

from celery_retrykit.execution.outcomes import CeleryFailed, Outage
from celery_retrykit.outages import is_from_a_replica, is_outage

_REPORTING = {"store_result", "mark_as_done", "mark_as_failure"}


def explain(error: BaseException, task: Task, request: dict[str, Any], reported: bool) -> CeleryFailed:
    """`reported` says that Celery then managed to report `error` as the job's failure."""
    functions, earlier, link = _functions(error), set(), error
    for _ in range(20):
        link = link.__context__ or link
        earlier |= _functions(link)
    # Celery sends a chain's next step before it stores the result, so it did if any of these errors is from there.
    next_steps_sent = "mark_as_done" in functions | earlier
    if reported and (request.get("errbacks") or request.get("chord")):
        will_pass = False  # they have been told of a failure, and cannot be told otherwise
    elif "_call_task_errbacks" in functions or not functions & _REPORTING:
        is_publish = isinstance(error, OperationalError) or "basic_publish" in functions | earlier
        will_pass = is_publish and is_outage(error) and "before_start" not in functions
    else:
        will_pass = is_backend_outage(error, task)
    is_doubtful = reported and not (isinstance(error, ResponseError) and is_outage(error))
    return CeleryFailed(error, Outage(is_doubtful) if will_pass else None, next_steps_sent)


def is_backend_outage(error: BaseException, task: Task) -> bool:
    if is_from_a_replica(error) and isinstance(task.backend, RedisBackend):
        task.backend.client.connection_pool.disconnect(inuse_connections=False)
    return is_outage(error) or isinstance(
        error, (BackendError, *getattr(task.backend, "connection_errors", ()))
    )


def _functions(error: BaseException) -> set[str]:
    return {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
