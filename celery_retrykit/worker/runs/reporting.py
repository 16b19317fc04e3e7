"""Telling an outage from any other error that arises while Celery reports a result.

Celery gives no sign of how far it came, so this reads the names of its functions in the traceback.
"""

import traceback
from functools import cache
from typing import Any

from celery import Task
from celery.backends.base import Backend
from celery.backends.redis import RedisBackend
from celery.exceptions import BackendError
from kombu.exceptions import OperationalError
from redis import ResponseError

from celery_retrykit.caller.wrapping import wrap
from celery_retrykit.execution.outcomes import CeleryFailed, Outage, Succeeded
from celery_retrykit.execution.run import active_run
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
    may_be_refused = reported and not (isinstance(error, ResponseError) and is_outage(error))
    return CeleryFailed(error, Outage(may_be_refused) if will_pass else None, next_steps_sent)


class ResultNotStored(BaseException):
    """Gets past Celery's tracer, which would report a failure if the backend came back just then."""


@cache
def keep_successes() -> None:
    wrap(Backend, "mark_as_done", _mark_as_done)


def _mark_as_done(backend: Any, own: Any, /, *args: Any, **options: Any) -> Any:
    try:
        return own(*args, **options)
    except Exception as error:
        run = active_run.get()
        if run and run.job.mode.in_worker and isinstance(run.outcome, Succeeded) and is_outage(error):
            request = run.job.task.request
            if (request.errbacks or request.chord) and is_backend_outage(error, run.job.task):
                raise ResultNotStored(CeleryFailed(error, Outage(False), next_steps_sent=True)) from error
        raise


def is_backend_outage(error: BaseException, task: Task) -> bool:
    if is_from_a_replica(error) and isinstance(task.backend, RedisBackend):
        task.backend.client.connection_pool.disconnect(inuse_connections=False)
    return is_outage(error) or isinstance(
        error, (BackendError, *getattr(task.backend, "connection_errors", ()))
    )


def _functions(error: BaseException) -> set[str]:
    return {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
