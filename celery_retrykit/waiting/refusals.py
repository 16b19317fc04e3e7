"""Parked jobs that the broker refuses, mostly because their queue is gone. They back off, and get rows in the end."""

import time
from contextlib import suppress
from dataclasses import dataclass

from celery.app.task import Context

from celery_retrykit.capture import capture
from celery_retrykit.jobs import rows, tracking
from celery_retrykit.log import error_line, logger, warn_rarely
from celery_retrykit.messages.brokers.base import BrokerUnavailable, Unroutable
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.messages.header import Header, task_digest
from celery_retrykit.messages.publisher import BackendUnavailable
from celery_retrykit.messages.routes import route_to
from celery_retrykit.messages.work import CrashToJudge, Ending
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Status

#: The seconds between tries.
WAIT = 5.0
#: A queue that is being moved or declared anew is back within this long.
PATIENCE = 60.0


@dataclass
class _Refusal:
    first: float
    last: float


#: By route or, where the route is not to blame, by task id. Each dispatcher keeps its own.
_refusals: dict[str, _Refusal] = {}


def publish(runtime: Runtime, envelope: Envelope, is_first: bool = False) -> bool:
    """False if the job is to stay parked. Otherwise it is on the broker, or has its row."""
    now, route = time.monotonic(), f"{envelope.route.exchange} {envelope.route.routing_key}"
    known = _refusals.get(route)
    if known and now - known.last < WAIT and now - known.first < PATIENCE:
        return False
    try:
        runtime.publisher.publish(envelope)
    except BrokerUnavailable:
        raise
    except BackendUnavailable as error:
        warn_rarely("The result backend is down; a chord waits for it", error)
        return False
    except Exception as error:
        is_route = isinstance(error, Unroutable)
        has_waited = _refused_for(route if is_route else envelope.task_id, now) >= PATIENCE
        if not (has_waited or (isinstance(error, Unroutable) and error.is_final)):
            warn_rarely("Cannot send a parked job; it gets a row if that goes on", error)
            return False
        give_up(runtime, envelope, error, Reason.UNROUTABLE)
        _refusals.pop(envelope.task_id, None)
    else:
        _refusals.pop(route, None)
        tracking.note_queued(runtime, envelope, is_first=is_first)
    return True


def _refused_for(key: str, now: float) -> float:
    if key not in _refusals or now - _refusals[key].last > PATIENCE:
        for old in [name for name, refusal in list(_refusals.items()) if now - refusal.last > PATIENCE]:
            _refusals.pop(old, None)
    refusal = _refusals.setdefault(key, _Refusal(now, now))
    refusal.last = now
    return now - refusal.first


def give_up(runtime: Runtime, envelope: Envelope, error: Exception, reason: Reason) -> None:
    """End a job that the broker will not carry any further, with none of its task's code."""
    work = envelope.header().work
    if work and not isinstance(work, CrashToJudge):  # the job is over already
        if work.ending:
            rows.record(runtime, envelope, work.ending)
        return
    has_not_run = reason == Reason.UNROUTABLE and not work
    attempts = envelope.attempt - 1 if has_not_run else envelope.attempt
    ending = Ending(status=Status.FAILED, reason=reason, error=capture(error), attempts=attempts)
    rows.record(runtime, envelope, ending)
    logger.error(
        "%s[%s]: giving up (%s): %s", envelope.task_name, envelope.task_id, reason, error_line(error)
    )
    request = Context(envelope.headers, **envelope.properties)
    with suppress(UnreadableMessage):
        request.update(envelope.payload()[2])  # its chain and its chord
    try:
        options = {"request": request, "store_result": not request.ignore_result, "call_errbacks": False}
        runtime.app.backend.mark_as_failure(envelope.task_id, error, **options)
    except Exception as problem:
        warn_rarely("Cannot store the state of a job that has given up", problem)


def record_damaged(
    runtime: Runtime, found: bytes, error: Exception, job_id: str, task_id: str = "", task_name: str = ""
) -> None:
    """Give a row to a stored message that cannot be opened, with the bytes that were found."""
    headers, route = {"id": task_id, "task": task_name}, route_to(runtime.app.conf.task_default_queue)
    wreck = Envelope(found, "application/data", "binary", headers, {}, route)
    ending = Ending(status=Status.FAILED, reason=Reason.UNDECODABLE, error=capture(error))
    rows.record(runtime, wreck.with_headers(Header(job=job_id, task=task_digest(task_id))), ending)
