"""Revocations that outlive the workers that heard them."""

import time
from collections.abc import Iterator, Sequence

from celery.app.task import Context

from celery_retrykit.jobs import rows
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header, tie
from celery_retrykit.messages.work import ResultToReport
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.parking import Parked, ParkingStore

_LEASE = 10.0


def counter(task_id: str) -> str:
    return f"revoked:{tie(task_id)}"


def remember(runtime: Runtime, task_id: str, seconds: float) -> None:
    if runtime.counters:
        runtime.counters.bump(counter(task_id), seconds)


def revoked(runtime: Runtime, task_ids: Sequence[str]) -> set[str]:
    found = (
        runtime.counters.present([counter(task_id) for task_id in task_ids]) if runtime.counters else set()
    )
    return {task_id for task_id in task_ids if counter(task_id) in found} if found else set()


def parked_keys(runtime: Runtime, task_id: str) -> list[tuple[ParkingStore, str]]:
    return [(store, key) for store in runtime.parking for key in store.keys(f"{tie(task_id)}.")]


def claim_parked(runtime: Runtime, task_id: str, job_id: str = "") -> Iterator[tuple[ParkingStore, Parked]]:
    """Lease the parked jobs that have this task id."""
    for store in runtime.parking:
        for key in store.keys(f"{tie(task_id)}.{job_id}"):
            if job := store.claim(key, _LEASE):
                if runtime.scope.is_foreign(job.environment):
                    store.release([job], max(job.due - time.time(), 0))
                    continue
                yield store, job


def end(runtime: Runtime, envelope: Envelope) -> None:
    """Show a parked job as revoked."""
    rows.reopen(runtime, envelope.header())
    request = Context(envelope.headers, **envelope.properties)
    try:
        runtime.app.backend.mark_as_revoked(envelope.task_id, "revoked", request, not request.ignore_result)
    except Exception as error:
        warn_rarely("Cannot store the state of a revoked job; the worker that gets its notice will", error)


def is_notice(header: Header) -> bool:
    return isinstance(header.work, ResultToReport) and header.work.report.is_revoked
