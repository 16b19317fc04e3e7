"""`self.retry()`: Celery's call, turned into a request that the run carries out once the body is left."""

import sys
from dataclasses import replace
from datetime import datetime
from typing import Any

from celery import Task
from celery.exceptions import MaxRetriesExceededError, Retry
from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_retrykit.execution.executor import AskedRetry
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import Retrying
from celery_retrykit.execution.run import Run
from celery_retrykit.messages.envelope import Envelope, route_of, route_to
from celery_retrykit.messages.publisher import eta_in
from celery_retrykit.policy.decision import Failure, Reason
from celery_retrykit.policy.outcomes import RetryLater


def ask(
    run: Run,
    args: Any,
    kwargs: Any,
    error: BaseException | None,
    eta: datetime | str | None,
    countdown: float | None,
    max_retries: int | None,
    options: dict[str, Any],
) -> Retry:
    """Note the request, and return the exception that ends the body. With no attempt left, raise instead."""
    asked = RetryLater(_delay(run.job, eta, countdown))
    asked.max_attempts = None if max_retries is None else max(max_retries + 1, 1)
    if isinstance(error, Retry):  # a catch-all has caught the first request, and asks again
        error = error.exc
    executor, is_retrying = run.executor, isinstance(run.outcome, Retrying)
    attempt, limit = executor.context.attempt, asked.max_attempts or run.job.policy.max_attempts
    if not is_retrying and limit is not None and attempt >= limit:
        # Raised from here, since code that follows Celery's docs catches it around the call.
        error = error or MaxRetriesExceededError(f"no attempt is left after {attempt}")
        executor.ask_for_retry(AskedRetry(Failure(error, final=Reason.EXHAUSTED)))
        raise error

    handled: Any = sys.exception()
    failure = Failure(error or (handled.exc if isinstance(handled, Retry) else handled) or asked, asked)
    executor.ask_for_retry(AskedRetry(failure, _changed(run.job, args, kwargs, options)))
    if not executor.has_begun:  # from `before_start`, which then stands in for the body
        run.tell_celery(run.attempt(lambda: None))
    elif not (executor.is_in_body or is_retrying):
        raise RuntimeError("self.retry() came after the attempt was decided. Call it in the task's body.")
    return Retry(exc=error, when=asked.delay)


def _delay(job: Job, eta: datetime | str | None, countdown: float | None) -> float | None:
    if countdown is None and eta:
        countdown = maybe_make_aware(maybe_iso8601(eta), job.runtime.app.timezone).timestamp() - job.now()
    if countdown is None and job.task.default_retry_delay != Task.default_retry_delay:
        countdown = job.task.default_retry_delay
    return max(countdown, 0) if isinstance(countdown, int | float) else countdown


def _changed(job: Job, args: Any, kwargs: Any, options: dict[str, Any]) -> Envelope | None:
    """The message with the arguments and options that were given, if any were."""
    options = {key: value for key, value in options.items() if value is not None}
    if args is None and kwargs is None and not options:
        return None
    envelope, app = job.envelope, job.runtime.app
    if args is not None or kwargs is not None or "serializer" in options:
        envelope = envelope.with_arguments(
            args, kwargs, trusted=True, serializer=options.pop("serializer", None)
        )
    headers = dict(options.pop("headers", {}))
    headers |= {key: options.pop(key) for key in ("shadow", "argsrepr", "kwargsrepr") if key in options}
    if "expires" in options:
        expires = options.pop("expires")
        aware = (
            None
            if isinstance(expires, int | float)
            else maybe_make_aware(maybe_iso8601(expires), app.timezone)
        )
        headers["expires"] = aware.isoformat() if aware else eta_in(max(expires + job.skipped, 1e-6))
    if options.keys() & {"time_limit", "soft_time_limit"}:
        hard, soft = envelope.headers.get("timelimit") or (None, None)
        headers["timelimit"] = [options.pop("time_limit", hard), options.pop("soft_time_limit", soft)]
    route = envelope.route
    if queue := options.pop("queue", None):
        route = route_to(getattr(queue, "name", queue))
    if options.keys() & {"exchange", "routing_key"}:
        exchange = options.pop("exchange", route.exchange)
        route = route_of(
            app, getattr(exchange, "name", exchange), options.pop("routing_key", route.routing_key)
        )
    properties = envelope.properties | {
        k: options.pop(k) for k in ("priority", "delivery_mode") if k in options
    }
    compression = options.pop("compression", envelope.compression)
    if options:
        raise TypeError(f"RetryTask.retry() does not take {', '.join(sorted(options))}.")
    return replace(
        envelope.with_headers(**headers), route=route, properties=properties, compression=compression
    )
