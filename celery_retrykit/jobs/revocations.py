"""Revocations that outlive the workers that heard them."""

from collections.abc import Sequence
from contextlib import suppress

from celery.app.task import Context

from celery_retrykit.jobs import rows
from celery_retrykit.log import logger
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.messages.header import tie
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.parking import Parked, ParkingStore

_LEASE = 10.0


def _counter(task_id: str) -> str:
    return f"revoked:{tie(task_id)}"


def remember(runtime: Runtime, task_id: str, seconds: float) -> None:
    if runtime.counters:
        runtime.counters.bump(_counter(task_id), seconds)


def revoked(runtime: Runtime, task_ids: Sequence[str]) -> set[str]:
    found = (
        runtime.counters.present([_counter(task_id) for task_id in task_ids]) if runtime.counters else set()
    )
    return {task_id for task_id in task_ids if _counter(task_id) in found} if found else set()


def parked_keys(runtime: Runtime, task_id: str) -> list[tuple[ParkingStore, str]]:
    return [(store, key) for store in runtime.parking for key in store.keys(f"{tie(task_id)}.")]


def cancel_parked(runtime: Runtime, task_id: str, by: str = "") -> int:
    """Cancel the parked jobs with this task id, and return how many there were."""
    cancelled = 0
    for store, key in parked_keys(runtime, task_id):
        if job := store.claim(key, _LEASE):
            drop(runtime, store, job, by)
            cancelled += 1
    return cancelled


def drop(runtime: Runtime, store: ParkingStore, job: Parked, by: str = "") -> None:
    """End a leased job as Celery ends a revoked one."""
    with suppress(UnreadableMessage):
        envelope = runtime.codec.load(job.message)
        rows.reopen(runtime, envelope.header(), by)
        request = Context(envelope.headers, **envelope.properties)
        with suppress(UnreadableMessage):
            request.update(envelope.payload()[2])  # a chord must hear that its member is gone
        store_result = not request.ignore_result
        runtime.app.backend.mark_as_revoked(
            envelope.task_id, "revoked", request=request, store_result=store_result
        )
    store.remove([job])
    logger.info("%s[%s]: cancelled while it waited", job.task_name, job.task_id)
