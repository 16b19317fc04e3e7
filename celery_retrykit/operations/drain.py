"""Handing every parked and held job back to the broker, as a message that a worker without retrykit runs."""

import time
from collections import Counter
from dataclasses import dataclass, field

from celery_retrykit.jobs import revocations, rows, tracking
from celery_retrykit.log import error_line, logger
from celery_retrykit.messages.brokers.base import Unroutable
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.messages.work import RowToWrite
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending import unsent_requeues
from celery_retrykit.stores.parking import Parked, ParkingStore

_LEASE = 10.0
_NEEDS_A_WORKER = "Their run has begun, and a worker with retrykit must see to its end."


@dataclass
class Drained:
    sent: int = 0
    #: Revoked, or over but for a row, which is written now.
    ended: int = 0
    #: How many are still parked, by why.
    left: Counter[str] = field(default_factory=Counter)


def drain(runtime: Runtime, by: str = "", dry_run: bool = False) -> Drained:
    """Raises if the broker or a store is down. What is not sent stays parked, so it can be run again."""
    drained = Drained()
    for store in runtime.parking:
        before = drained.left.total()
        if dry_run:
            drained.sent += sum(not runtime.scope.is_foreign(job.environment) for job in store.waiting())
            continue
        for key in store.keys(""):
            if job := store.claim(key, _LEASE):
                _hand_back(runtime, store, job, drained)
        if (rest := store.count() - (drained.left.total() - before)) > 0:
            drained.left["A dispatcher has them just now, or a worker has parked them since."] += rest
    while not dry_run and runtime.failures and (job_ids := runtime.failures.unsent(time.time(), 100)):
        for job_id in job_ids:
            unsent_requeues.send_requeued(runtime, job_id)
        if runtime.failures.unsent(time.time(), 100) == job_ids:  # of a later format
            break
    if not dry_run:
        logger.warning("%s has drained %s parked jobs to the broker", by or "Someone", drained.sent)
    return drained


def _hand_back(runtime: Runtime, store: ParkingStore, job: Parked, drained: Drained) -> None:
    wait, obstacle = job.seconds_left, None
    if runtime.scope.is_foreign(job.environment):
        store.release([job], wait)
        drained.left[f"They belong to the environment {job.environment!r}."] += 1
        return
    try:
        # A held job is due when it would give up. With no guard left to ask, it runs now.
        obstacle = _send(runtime, runtime.codec.load(job.message), 0 if job.kind.is_hold else wait, drained)
    except (UnreadableMessage, Unroutable) as error:
        obstacle = error_line(error)
    except Exception:
        store.release([job], wait)
        raise
    if obstacle:
        store.release([job], wait)
        drained.left[obstacle] += 1
    else:
        store.remove([job])


def _send(runtime: Runtime, envelope: Envelope, wait: float, drained: Drained) -> str | None:
    """Returns why the job must stay parked, if it must."""
    header = envelope.header()
    if isinstance(work := header.work, RowToWrite):
        rows.record(runtime, envelope, work.ending)
    elif revocations.revoked(runtime, [envelope.task_id]) or revocations.is_notice(header):
        revocations.end(runtime, envelope)
    elif work or header.may_be_duplicate:
        return _NEEDS_A_WORKER
    else:
        wait = max(wait, (header.not_before or 0) - time.time())
        runtime.publisher.publish(envelope.with_headers(header.but(is_drained=True, not_before=None)), wait)
        tracking.note_queued(runtime, envelope, wait)
        drained.sent += 1
        return None
    drained.ended += 1
    return None
