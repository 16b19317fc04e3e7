"""Letting Celery make a job's message, and taking that in place of the broker."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from celery_retrykit.caller import results
from celery_retrykit.messages.recorder import Recorder
from celery_retrykit.messages.routes import route_through
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.message import Fallback, OutgoingMessage
from celery_retrykit.stores.waits import WaitKind


def record(
    runtime: Runtime, send_task: Callable[..., Any], fallback: Fallback
) -> tuple[Any, OutgoingMessage | None]:
    """The job's AsyncResult and message. A retry that the running job's executor has kept for itself has none."""
    app, recorder = runtime.app, Recorder(runtime.app, runtime.broker.connection)
    with results.putting_off() as put_off:
        result = send_task(producer=recorder)
    if (envelope := recorder.envelope) is None:
        return result, None
    if recorder.delayed:  # it has lost its exchange, which is needed should it be parked
        key = envelope.route.routing_key
        if queue := next((q for q in list(app.amqp.queues.values()) if q.routing_key == key), None):
            envelope = replace(envelope, route=route_through(app, queue.exchange.name, key))
    if fallback is Fallback.OUTBOX or put_off.chord_sizes:
        sizes, put_off.chord_sizes = put_off.chord_sizes or None, {}
        header = envelope.header().but(is_outboxed=True, eta=envelope.headers.get("eta"), chord_sizes=sizes)
        envelope = envelope.with_headers(header.but(progress_key=None))  # it has a job id from now on
    due = envelope.time_in("eta", app.timezone) or 0
    return result, OutgoingMessage(
        envelope,
        due,
        WaitKind.UNSENT,
        fallback=fallback,
        delayed_route=recorder.delayed,
        declare=recorder.declare,
    )
