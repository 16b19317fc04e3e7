"""Ending a parked job that has been revoked, cancelled or erased, as Celery ends a revoked one."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from uuid import uuid4

from celery.worker.state import REVOKE_EXPIRES

from celery_retrykit.capture import ErrorText
from celery_retrykit.jobs import revocations, tombstones
from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.messages.envelope import Envelope, NewerFormat, UnreadableMessage
from celery_retrykit.messages.header import task_digest
from celery_retrykit.messages.sequence import untracked
from celery_retrykit.messages.work import Report, ResultToReport
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.facts import Revoked
from celery_retrykit.stores.parking import Parked, ParkingQueue, ParkingStore
from celery_retrykit.stores.waits import WaitKind

_LEASE = 10.0


def revoke(runtime: Runtime, task_ids: Iterable[str]) -> None:
    """Both the process that revokes and each worker that hears of it do this."""
    for task_id in task_ids:
        # First, so that a job which is parked or leased meanwhile sees it.
        revocations.remember(runtime, task_id, REVOKE_EXPIRES)
        for store, job in _claim(runtime, task_id):
            drop(runtime, store, job)


def revoke_if_parked(runtime: Runtime, task_ids: Iterable[str]) -> None:
    """For the process that revokes, since no worker may be running. It writes nothing for a job that is not parked."""
    try:
        revoke(runtime, (task_id for task_id in task_ids if any(parked_keys(runtime, task_id))))
    except Exception as error:  # Celery's own revoke must still be sent
        warn_rarely(
            "Cannot cancel a revoked job that may be parked; a worker that hears the revoke will", error
        )


def drop_if_revoked(runtime: Runtime, *envelopes: Envelope) -> None:
    """For jobs that have just been parked. A revoke, or an erasure, that came while one was out found nothing."""
    jobs = [
        (envelope.task_id, header.job, tombstones.marks_of(envelope))
        for envelope in envelopes
        if not revocations.is_notice(header := envelope.header())
    ]
    try:
        found = runtime.facts.known(flag for task_id, _, marks in jobs for flag in (Revoked(task_id), *marks))
        for task_id, job_id, marks in jobs if found else ():
            is_revoked, is_erased = Revoked(task_id) in found, not found.isdisjoint(marks)
            if is_revoked or is_erased:
                for store, job in _claim(runtime, task_id, "" if is_revoked else job_id):
                    drop(runtime, store, job, is_erased)
    except Exception as error:  # the job is parked, and an error would make the caller keep a second copy
        report_failure("Cannot check for revocations; the dispatcher will", error)


def drop(runtime: Runtime, store: ParkingQueue, job: Parked, is_erased: bool = False) -> None:
    """End a leased job. A worker gets the notice, since only a worker may open the message."""
    try:
        envelope = runtime.codec.load(job.message)
        revocations.end(runtime, envelope)
        _send_notice(
            runtime, store, job, revoked_notice(tombstones.emptied(envelope) if is_erased else envelope)
        )
    except UnreadableMessage as error:
        if isinstance(error, NewerFormat) and not is_erased:  # a dispatcher that can open it will end it
            store.release([job], 0)
            return
    store.remove([job])
    logger.info("%s[%s]: cancelled while it waited", job.task_name, job.task_id)


def revoked_notice(envelope: Envelope) -> Envelope:
    """The message with which a worker tells a job's result, its chord and the signals that it is revoked."""
    report = Report(error=ErrorText("celery.exceptions.TaskRevokedError", "revoked"), is_revoked=True)
    work = ResultToReport(report=report)
    header = envelope.header().but(work=work, not_before=None, batch=None, reservation=None)
    return untracked(envelope.with_headers(header, expires=None))


def parked_keys(runtime: Runtime, task_id: str, job_id: str = "") -> Iterator[tuple[ParkingStore, str]]:
    return (
        (store, key) for store in runtime.parking for key in store.keys(f"{task_digest(task_id)}.{job_id}")
    )


def _claim(runtime: Runtime, task_id: str, job_id: str = "") -> Iterator[tuple[ParkingStore, Parked]]:
    for store, key in parked_keys(runtime, task_id, job_id):
        if job := store.claim(key, _LEASE):
            if runtime.scope.is_foreign(job.environment):
                store.release([job], job.seconds_left)
            else:
                yield store, job


def _send_notice(runtime: Runtime, store: ParkingQueue, job: Parked, notice: Envelope) -> None:
    try:
        runtime.publisher.publish(notice, 0)
    except Exception as error:  # whatever the broker says, the job must not run
        report_failure("Cannot send the notice of a cancelled job, so it is parked in the job's place", error)
        parked = replace(job, kind=WaitKind.CANCELLED, held_by=None, unsent_since=None)
        store.park(replace(parked, message=runtime.codec.dump(notice), token=uuid4().hex), 0)
