"""Parked jobs that the broker refuses, mostly because their queue is gone. They back off, and get rows in the end."""

import time
from contextlib import suppress
from dataclasses import dataclass

from celery.app.task import Context

from celery_retrykit.capture import capture
from celery_retrykit.jobs import rows
from celery_retrykit.log import error_line, logger, warn_rarely
from celery_retrykit.messages.brokers.base import BrokerUnavailable, Unroutable
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.messages.publisher import BackendUnavailable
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


def publish(runtime: Runtime, envelope: Envelope) -> bool:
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
        _give_up(runtime, envelope, error)
        _refusals.pop(envelope.task_id, None)
    else:
        _refusals.pop(route, None)
    return True


def _refused_for(key: str, now: float) -> float:
    if key not in _refusals or now - _refusals[key].last > PATIENCE:
        for old in [name for name, refusal in list(_refusals.items()) if now - refusal.last > PATIENCE]:
            _refusals.pop(old, None)
    refusal = _refusals.setdefault(key, _Refusal(now, now))
    refusal.last = now
    return now - refusal.first


def _give_up(runtime: Runtime, envelope: Envelope, error: Exception) -> None:
    work = envelope.header().work
    if work and not isinstance(work, CrashToJudge):  # the job is over already
        if work.ending:
            rows.record(runtime, envelope, work.ending)
        return
    ending = Ending(
        status=Status.FAILED,
        reason=Reason.UNROUTABLE,
        error=capture(error),
        attempts=envelope.attempt - (not work),
    )
    rows.record(runtime, envelope, ending)
    logger.error(
        "%s[%s]: giving up (unroutable): %s", envelope.task_name, envelope.task_id, error_line(error)
    )
    request = Context(envelope.headers, **envelope.properties)
    with suppress(UnreadableMessage):
        request.update(envelope.payload()[2])  # its chain and its chord
    try:
        options = {"request": request, "store_result": not request.ignore_result, "call_errbacks": False}
        runtime.app.backend.mark_as_failure(envelope.task_id, error, **options)
    except Exception as problem:
        warn_rarely("Cannot store the state of an unroutable job", problem)
