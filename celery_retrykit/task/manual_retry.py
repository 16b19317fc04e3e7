"""`self.retry()`: Celery's call, turned into a request that the run carries out once the body is left."""

import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any

from celery import Task
from celery.exceptions import MaxRetriesExceededError, Retry
from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_retrykit.execution.executor import AskedRetry
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import Retrying
from celery_retrykit.execution.run import Run, active_run
from celery_retrykit.policy.decision import Failure, Reason
from celery_retrykit.policy.outcomes import RetryLater
from celery_retrykit.task.retry_options import changed_message


def retry(
    task: Task,
    celerys_own: Callable[..., Retry],
    /,
    args: Any = None,
    kwargs: Any = None,
    exc: Any = None,
    throw: bool = True,
    eta: Any = None,
    countdown: float | None = None,
    max_retries: int | None = None,
    **options: Any,
) -> Retry:
    run = active_run.get()
    if run is None or run.job.task.name != task.name or not run.job.cover.has_policy:
        return celerys_own(args, kwargs, exc, throw, eta, countdown, max_retries, **options)
    signal = _ask(run, args, kwargs, exc, eta, countdown, max_retries, options)
    if throw:
        raise signal
    return signal


def _ask(
    run: Run,
    args: Any,
    kwargs: Any,
    exc: Any,
    eta: datetime | str | None,
    countdown: float | None,
    max_retries: int | None,
    options: dict[str, Any],
) -> Retry:
    """Note the request, and return the exception that ends the body. With no attempt left, raise instead."""
    asked = RetryLater(_delay(run.job, eta, countdown))
    asked.max_attempts = None if max_retries is None else max(max_retries + 1, 1)
    # A catch-all has caught the first request, and asks again.
    exc = exc.exc if isinstance(exc, Retry) else exc
    error = exc if isinstance(exc, BaseException) else None
    if exc is not None and error is None:  # Celery takes anything else for a note on the retry
        asked.note = str(exc)
    executor, is_retrying = run.executor, isinstance(run.outcome, Retrying)
    context, limit = executor.context, asked.max_attempts or run.job.policy.max_attempts
    if not is_retrying and limit is not None and context.counted_attempts >= limit:
        # This is raised from `retry()` itself, since code that follows Celery's docs catches it around that call.
        error = error or MaxRetriesExceededError(
            f"no attempt is left after {context.attempt}" + (f": {asked.note}" if asked.note else "")
        )
        executor.ask_for_retry(AskedRetry(Failure(error, asked, final=Reason.EXHAUSTED)))
        raise error

    handled: Any = sys.exception()
    failure = Failure(error or (handled.exc if isinstance(handled, Retry) else handled) or asked, asked)
    executor.ask_for_retry(AskedRetry(failure, changed_message(run.job, args, kwargs, options)))
    if not executor.has_begun:  # from `before_start`, which then stands in for the body
        run.tell_celery(run.attempt(lambda: None))
    elif not (executor.is_in_body or is_retrying):
        raise RuntimeError("self.retry() came after the attempt was decided. Call it in the task's body.")
    return Retry(exc=error, when=asked.delay)


def _delay(job: Job, eta: datetime | str | None, countdown: float | None) -> float | None:
    if countdown is None and eta:
        countdown = maybe_make_aware(maybe_iso8601(eta), job.runtime.app.timezone).timestamp() - job.now()
    if (
        countdown is None
        and not job.cover.is_plain
        and job.task.default_retry_delay != Task.default_retry_delay
    ):
        countdown = job.task.default_retry_delay
    return max(countdown, 0) if isinstance(countdown, int | float) else countdown
