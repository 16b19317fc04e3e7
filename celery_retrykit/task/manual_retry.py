"""`self.retry()`: Celery's call, turned into a request that the run carries out once the body is left."""

import sys
from dataclasses import replace
from datetime import datetime
from typing import Any

from celery import Task
from celery.exceptions import MaxRetriesExceededError, Retry
from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_retrykit.jobs.envelope import Envelope, route_of, route_to
from celery_retrykit.jobs.publisher import eta_in
from celery_retrykit.policy.decision import Failure, Reason
from celery_retrykit.policy.outcomes import RetryLater
from celery_retrykit.task.run import Run, expiry_of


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
    asked = RetryLater(_delay(run, eta, countdown))
    asked.max_attempts = None if max_retries is None else max(max_retries + 1, 1)
    if isinstance(error, Retry):  # a catch-all has caught the first request, and asks again
        error = error.exc
    limit = asked.max_attempts or run.context.policy.max_attempts
    if run.outgoing is None and limit is not None and run.context.attempt >= limit:
        # Raised from here, since code that follows Celery's docs catches it around the call.
        error = error or MaxRetriesExceededError(f"no attempt is left after {run.context.attempt}")
        run.requested = Failure(error, final=Reason.EXHAUSTED)
        raise error

    run.requested_envelope = _changed(run, args, kwargs, options)
    if run.requested_envelope:
        run.context.expires = expiry_of(run.requested_envelope)
    handled: Any = sys.exception()
    run.requested = Failure(error or (handled.exc if isinstance(handled, Retry) else handled) or asked, asked)
    if not run.entered:  # from before_start
        run.entered = True
        run.settle(run.requested)
    elif not run.in_body and run.outgoing is None:
        raise RuntimeError("self.retry() came after the attempt was decided. Call it in the task's body.")
    return Retry(exc=error, when=asked.delay)


def _delay(run: Run, eta: datetime | str | None, countdown: float | None) -> float | None:
    if countdown is None and eta:
        countdown = maybe_make_aware(maybe_iso8601(eta), run.kit.app.timezone).timestamp() - run.now()
    if countdown is None and run.task.default_retry_delay != Task.default_retry_delay:
        countdown = run.task.default_retry_delay
    return max(countdown, 0) if isinstance(countdown, int | float) else countdown


def _changed(run: Run, args: Any, kwargs: Any, options: dict[str, Any]) -> Envelope | None:
    """The message with the arguments and options that were given, if any were."""
    options = {key: value for key, value in options.items() if value is not None}
    if args is None and kwargs is None and not options:
        return None
    envelope, app = run.envelope, run.kit.app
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
        headers["expires"] = aware.isoformat() if aware else eta_in(max(expires + run.skipped, 1e-6))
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
