"""Revocations that outlive the workers that heard them."""

from collections.abc import Sequence
from contextlib import suppress

from celery.app.task import Context
from celery.worker.state import REVOKE_EXPIRES

from celery_retrykit.jobs import rows
from celery_retrykit.jobs.envelope import Envelope, UnreadableMessage
from celery_retrykit.jobs.header import tie
from celery_retrykit.jobs.kit import Kit
from celery_retrykit.log import logger
from celery_retrykit.stores.parking import Parked, ParkingStore

_LEASE = 10.0


def _mark(task_id: str) -> str:
    return f"revoked:{tie(task_id)}"


def remember(kit: Kit, task_id: str) -> None:
    """Note the revocation for as long as a worker would."""
    if kit.marks:
        kit.marks.bump(_mark(task_id), REVOKE_EXPIRES)


def revoked(kit: Kit, task_ids: Sequence[str]) -> set[str]:
    marks = kit.marks.present([_mark(task_id) for task_id in task_ids]) if kit.marks else set()
    return {task_id for task_id in task_ids if _mark(task_id) in marks} if marks else set()


def parked_keys(kit: Kit, task_id: str) -> list[tuple[ParkingStore, str]]:
    return [(store, key) for store in kit.parking for key in store.keys(f"{tie(task_id)}.")]


def cancel_parked(kit: Kit, task_id: str, by: str = "") -> int:
    """Cancel the parked jobs with this task id, and return how many there were."""
    cancelled = 0
    for store, key in parked_keys(kit, task_id):
        if job := store.claim(key, _LEASE):
            drop(kit, store, job, by)
            cancelled += 1
    return cancelled


def drop(kit: Kit, store: ParkingStore, job: Parked, by: str = "") -> None:
    """End a leased job as Celery ends a revoked one."""
    with suppress(UnreadableMessage):
        envelope = Envelope.from_bytes(job.message)
        rows.reopen(kit, envelope.header(), by)
        request = Context(envelope.headers, **envelope.properties)
        with suppress(UnreadableMessage):
            request.update(envelope.payload()[2])  # a chord must hear that its member is gone
        store_result = not request.ignore_result
        kit.app.backend.mark_as_revoked(
            envelope.task_id, "revoked", request=request, store_result=store_result
        )
    store.remove([job])
    logger.info("%s[%s]: cancelled while it waited", job.task_name, job.task_id)
