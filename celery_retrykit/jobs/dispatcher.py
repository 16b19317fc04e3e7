"""Moving due jobs from the stores to the broker. Any number of dispatchers may run, and any may be killed."""

import random
import time
from collections.abc import Sequence
from contextlib import suppress

from celery_retrykit.capture import capture, digest
from celery_retrykit.jobs import owed, refusals, revocations, rows
from celery_retrykit.jobs.sending import drop
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.brokers.base import BrokerUnavailable
from celery_retrykit.messages.envelope import Envelope, MissingKey, NewerFormat, UnreadableMessage
from celery_retrykit.messages.header import Header, tie
from celery_retrykit.messages.routes import route_to
from celery_retrykit.messages.work import Ending
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Status
from celery_retrykit.stores.parking import Parked, ParkingStore

BATCH, _PIPELINED_BATCH = 100, 400
#: A killed dispatcher's batch is sent by another after this long.
LEASE = 10.0
_HURRIED = 10
POLL = 0.25
_AFTER_ERROR = 1.0
_SKIP_FOR = 15.0


def dispatch_due(runtime: Runtime, store: ParkingStore, poll: float = POLL) -> float:
    jobs = store.lease(_PIPELINED_BATCH if runtime.publisher.push else BATCH, LEASE)
    try:
        if jobs:
            _send_leased(runtime, store, jobs)
        return 0 if jobs else store.rest(poll)
    except BrokerUnavailable as error:
        warn_rarely("The broker is down; parked jobs wait for it", error)
        return _AFTER_ERROR


def hurry(runtime: Runtime, keys: Sequence[str]) -> None:
    """Send the first few of the jobs that a guard has just woken, rather than wait for a dispatcher."""
    try:
        for key in keys[:_HURRIED]:
            if (store := runtime.redis_parking) and (job := store.claim(key, LEASE)):
                _send_leased(runtime, store, [job])
    except Exception as error:
        warn_rarely("Cannot send a woken job now; a dispatcher will", error)


def _send_leased(runtime: Runtime, store: ParkingStore, jobs: list[Parked]) -> None:
    """Send jobs, and give back those that there was no time for."""
    deadline = time.monotonic() + LEASE / 2
    pending = list(jobs)
    revoked = _revoked_among(runtime, pending)
    sent: list[Parked] = []
    try:
        sent += _send_together(runtime, [job for job in pending if job.task_id not in revoked])
        gone = {job.key for job in sent}
        pending = [job for job in pending if job.key not in gone]
        while pending and time.monotonic() < deadline:
            if _dispatch(runtime, store, pending[0], pending[0].task_id in revoked):
                sent.append(pending[0])
            del pending[0]
    finally:
        store.remove(sent)
        if pending:
            store.release(pending, 0)


def _send_together(runtime: Runtime, jobs: list[Parked]) -> list[Parked]:
    """Those that could be sent in one go. Whatever is the matter with the others is found one by one."""
    opened = []
    for job in jobs if runtime.publisher.push and len(jobs) > 1 else ():
        with suppress(UnreadableMessage):
            opened.append((job, runtime.codec.load(job.message)))
    taken = runtime.publisher.publish_together([envelope for _, envelope in opened])
    return [job for (job, _), is_taken in zip(opened, taken, strict=True) if is_taken]


def _revoked_among(runtime: Runtime, jobs: list[Parked]) -> set[str]:
    try:
        return revocations.revoked(runtime, [job.task_id for job in jobs])
    except Exception as error:
        warn_rarely("Cannot check parked jobs for revocations", error)
        return set()


def _dispatch(runtime: Runtime, store: ParkingStore, job: Parked, revoked: bool) -> bool:
    """Whether the job is safe elsewhere now. One that fails by itself is set aside, and blocks no other."""
    try:
        if (envelope := _open(runtime, job)) is None:
            return True
        if revoked and not revocations.is_notice(envelope.header()):
            drop(runtime, store, job)
        elif not refusals.publish(runtime, envelope):
            store.release([job], refusals.WAIT)
            return False
    except BrokerUnavailable:
        raise
    except Exception as error:
        warn_rarely("Cannot send a parked job; it stays parked", error)
        is_for_another = isinstance(error, NewerFormat) and not isinstance(error, MissingKey)
        store.release([job], _SKIP_FOR if is_for_another else _AFTER_ERROR * random.uniform(2, 5))
        return False
    return True


def _open(runtime: Runtime, job: Parked) -> Envelope | None:
    """The job's envelope. A damaged one gets a row instead, with the bytes that were found."""
    try:
        return runtime.codec.load(job.message)
    except NewerFormat:
        raise
    except UnreadableMessage as error:
        headers, route = (
            {"id": job.task_id, "task": job.task_name},
            route_to(runtime.app.conf.task_default_queue),
        )
        wreck = Envelope(job.message, "application/data", "binary", headers, {}, route)
        wreck = wreck.with_headers(Header(job=digest(job.key, job.token), task=tie(job.task_id)))
        rows.record(
            runtime, wreck, Ending(status=Status.FAILED, reason=Reason.UNDECODABLE, error=capture(error))
        )
        return None


def send_unsent_requeues(runtime: Runtime) -> float:
    """Those whose own publish did not happen."""
    sent = 0
    for job_id in runtime.need_failures().unsent(time.time(), BATCH):
        try:
            owed.send_owed(runtime, job_id)
            sent += 1
        except Exception as error:
            warn_rarely("Cannot send a requeued job; it will be tried again", error)
            if isinstance(error, BrokerUnavailable):
                break
    return 0 if sent == BATCH else _AFTER_ERROR
