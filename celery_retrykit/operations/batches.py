"""Requeueing many rows as a stored batch: starting it, steering it, running it, and its receipt."""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

from celery_retrykit.log import logger
from celery_retrykit.operations import pacing
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.queues import check_queue
from celery_retrykit.operations.requeue import Requeuer
from celery_retrykit.policy.errors import brief
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.batches import BATCH_FORMAT, MOVING, Batch, BatchStatus
from celery_retrykit.stores.failures import Status
from celery_retrykit.text import one_line

SLOWEST_RATE, FASTEST_RATE = 0.001, 10_000

_LEASE = 15.0
_IDLE = 1.0
_LOOK_AGAIN = 0.2


@dataclass(frozen=True)
class Receipt:
    """What has become of a batch's jobs, as their rows stand now."""

    succeeded: int
    #: By error class.
    failed_again: dict[str, int]
    #: Sent, and queued, running or between attempts.
    waiting: int
    not_sent: int
    #: Discarded, recovered, or pruned.
    otherwise: int


@dataclass(frozen=True)
class RequeueBatch:
    """A handle on a stored batch."""

    runtime: Runtime
    id: str

    def load(self) -> Batch:
        if (batch := self.runtime.batches.get(self.id)) is None:
            raise RequeueError(f"No batch has the id {brief(self.id)}.")
        return batch

    def pause(self, by: str = "") -> bool:
        note = f"Paused by {one_line(by, 255) or 'hand'}."
        return self._steer(MOVING, lambda batch: replace(batch, status=BatchStatus.PAUSED, note=note))

    def resume(self, by: str = "") -> bool:
        return self._steer((BatchStatus.PAUSED,), lambda batch: pacing.restarted(batch, time.time()))

    def cancel(self, by: str = "") -> bool:
        """The rows that it has not sent stay failed."""
        note = f"Cancelled by {one_line(by, 255) or 'hand'}."
        unfinished = (*MOVING, BatchStatus.PAUSED)
        return self._steer(unfinished, lambda batch: replace(batch, status=BatchStatus.CANCELLED, note=note))

    def receipt(self) -> Receipt:
        counts: Counter[str] = Counter()
        errors: Counter[str] = Counter()
        for share in self.runtime.batches.shares(self.id):
            if share.was_sent and share.status == Status.FAILED:
                errors[share.exception_type] += share.jobs
            elif share.status in (Status.FAILED, Status.REQUEUED, Status.RESOLVED):
                counts[share.status] += share.jobs
        return Receipt(
            succeeded=counts[Status.RESOLVED],
            failed_again=dict(errors.most_common()),
            waiting=counts[Status.REQUEUED],
            not_sent=counts[Status.FAILED],
            otherwise=self.load().total - counts.total() - errors.total(),
        )

    def _steer(self, statuses: tuple[str, ...], step: Callable[[Batch], Batch]) -> bool:
        while (batch := self.load()).status in statuses:
            if self.runtime.batches.save(step(batch)):
                return True
        return False


def check_rate(rate: Any) -> float:
    number = math.nan
    with suppress(TypeError, ValueError):
        number = math.nan if isinstance(rate, bool) else float(rate)
    if not SLOWEST_RATE <= number <= FASTEST_RATE:
        limits = f"from {SLOWEST_RATE} to {FASTEST_RATE}"
        raise RequeueError(f"{brief(rate)} is not a rate. Give the jobs a second as a number {limits}.")
    return number


def start(
    runtime: Runtime,
    members: Iterable[tuple[str, int]],
    rate: float | None,
    by: str,
    title: str,
    queue: str | None = None,
) -> tuple[RequeueBatch | None, int]:
    """Store a batch of these job ids and generations, for a dispatcher to run. None if there are no members."""
    now, rate = time.time(), None if rate is None else check_rate(rate)
    batch = Batch(
        id=uuid4().hex[:12],
        status="",
        title=one_line(title, 255),
        by=one_line(by, 255),
        created=now,
        rate=rate,
        queue=(queue := check_queue(runtime, queue)),
        format_version=BATCH_FORMAT if queue else 1,
    )
    total = runtime.batches.create(pacing.restarted(batch, now), members)
    return RequeueBatch(runtime, batch.id) if total else None, total


def run_batches(runtime: Runtime) -> float:
    """The dispatcher's duty: take the step of each batch that is due one."""
    batches = [batch for batch in runtime.batches.moving() if batch.format_version <= BATCH_FORMAT]
    due_times = [
        _step(runtime, batch) if batch.next_at <= time.time() else batch.next_at for batch in batches
    ]
    return min([_IDLE, *(due - time.time() for due in due_times)])


def _step(runtime: Runtime, before: Batch) -> float:
    """Send the next few jobs under a lease, and return when to look again. Repeating a step sends none twice."""
    store, started = runtime.batches, time.time()
    batch, count = pacing.plan(before, started)
    members = store.members(batch.id, batch.cursor, count or 1)
    if not members:
        batch = replace(batch, status=BatchStatus.DONE, note="")
    if not (members and count):
        if batch != before and store.save(batch) and batch.status == BatchStatus.PAUSED:
            logger.warning("The requeue %s has paused. %s", batch.id, batch.note)
        return started + _LOOK_AGAIN
    lease = started + _LEASE
    if not store.save(replace(batch, next_at=lease)):
        return started + _LOOK_AGAIN

    requeuer = Requeuer(runtime, batch.by, batch.id if batch.rate else None, batch.queue)
    cursor, sent = batch.cursor, 0
    try:
        for member in members:
            with suppress(RequeueError):
                sent += requeuer.requeue(member.job_id, member.generation)
            cursor = member.position
            if requeuer.trouble or time.time() > started + _LEASE / 2:
                break
    finally:
        next_at = started + (sent / batch.pace if batch.rate else 0)
        if requeuer.trouble:  # what is marked meanwhile would all be sent at once when the broker returns
            next_at = time.time() + _LEASE
        while (current := store.get(batch.id)) and current.next_at == lease:  # a person may have paused it
            if store.save(replace(current, cursor=cursor, sent=current.sent + sent, next_at=next_at)):
                break
    return next_at
