"""Moving due jobs from the stores to the broker. Any number of dispatchers may run, and any may be killed."""

import random
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import compress

from celery_retrykit.capture import digest
from celery_retrykit.jobs import copies, revocations, tracking
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.brokers.base import BrokerUnavailable
from celery_retrykit.messages.envelope import Envelope, MissingKey, NewerFormat, UnreadableMessage
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.parking import Parked, ParkingStore
from celery_retrykit.stores.waits import WaitKind
from celery_retrykit.waiting import refusals, unique_keys
from celery_retrykit.waiting.cancelling import drop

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
        runtime.left_a_job_at = time.monotonic()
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
    copies.note_sent_by_dispatcher(runtime, [job.task_id for job in jobs if job.kind == WaitKind.UNSENT])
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
    for job in jobs if len(jobs) > 1 else ():
        with suppress(UnreadableMessage):
            if not unique_keys.is_pending(job, envelope := runtime.codec.load(job.message)):
                opened.append((job, envelope))
    taken = runtime.publisher.publish_together([envelope for _, envelope in opened])
    sent = list(compress(opened, taken))
    for job, envelope in sent:
        tracking.note_queued(runtime, envelope, is_first=job.kind.is_before_any_run)
    return [job for job, _ in sent]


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
        elif unique_keys.is_pending(job, envelope):
            unique_keys.judge(runtime, envelope, 0, is_after_a_commit=True, sent_at=job.since)
        elif not refusals.publish(runtime, envelope, job.kind.is_before_any_run):
            store.release([job], refusals.WAIT)
            return False
    except BrokerUnavailable:
        raise
    except Exception as error:
        warn_rarely("Cannot send a parked job; it stays parked", error)
        runtime.left_a_job_at = time.monotonic()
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
        refusals.record_damaged(
            runtime, job.message, error, digest(job.key, job.token), job.task_id, job.task_name
        )
        return None
