"""Requeueing many rows as a stored batch: starting it, steering it, running it, and its receipt."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from uuid import uuid4

from celery_retrykit.log import logger
from celery_retrykit.operations import activity
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.rates import check_rate
from celery_retrykit.operations.readiness import broker_trouble
from celery_retrykit.operations.requeue import cautions, pacing
from celery_retrykit.operations.requeue.actions import Requeuer
from celery_retrykit.operations.requeue.queues import check_queue
from celery_retrykit.operations.requeue.receipts import Receipt, fate_of, review
from celery_retrykit.policy.errors import brief
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.batches import (
    BATCH_FORMAT,
    MOVING,
    PAUSED_BY,
    SENDABLE,
    UNFINISHED,
    Batch,
    BatchStatus,
    Fate,
    Member,
)
from celery_retrykit.stores.failures import Status
from celery_retrykit.text import count_of, one_line
from celery_retrykit.waiting.parking import parking_key_of

_LEASE = 15.0
_IDLE = 1.0
_LOOK_AGAIN = 0.2
#: If all its jobs have ended and none has reported for this many seconds, a batch starts a new trial.
_SILENCE = 3.0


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
        note = f"{PAUSED_BY}{one_line(by, 255) or 'hand'}."
        return self._steer(
            "paused", by, MOVING, lambda batch: replace(batch, status=BatchStatus.PAUSED, note=note)
        )

    def resume(self, by: str = "") -> bool:
        self.receipt()  # which ends a batch that has nothing left
        return self._steer(
            "resumed", by, (BatchStatus.PAUSED,), lambda batch: pacing.restarted(batch, time.time())
        )

    def cancel(self, by: str = "") -> bool:
        """The rows that it has not sent stay failed."""
        note = f"Cancelled by {one_line(by, 255) or 'hand'}."
        return self._steer(
            "cancelled", by, UNFINISHED, lambda batch: replace(batch, status=BatchStatus.CANCELLED, note=note)
        )

    def receipt(self) -> Receipt:
        return review(self.runtime, self.load())

    def whereabouts(self) -> str:
        """Say what the batch's status is, and who last paused, resumed or cancelled it."""
        last = activity.latest(self.runtime, self.id, 1)
        who = "".join(f"; it was last {each.verb} {activity.by_whom(each.by)}" for each in last)
        return f"{self.load().status}{who}"

    def _steer(self, verb: str, by: str, statuses: tuple[str, ...], step: Callable[[Batch], Batch]) -> bool:
        while (batch := self.load()).status in statuses:
            if verb == "resumed" and self.runtime.scope.is_foreign(batch.environment):
                raise RequeueError(
                    f"The requeue belongs to the environment {batch.environment!r}. Cancel it, and start one here."
                )
            if self.runtime.batches.save(step(batch)):
                activity.note(self.runtime, by, verb, f"the requeue of {batch.title}", ref=batch.id)
                return True
        return False


def title_for(kinds: Iterable[tuple[str, str, str | None]]) -> str:
    """Make a batch's title from the task, the error class and the part of each job in a sample."""
    tasks, errors, parts = (
        Counter(filter(None, column)) for column in [*zip(*kinds, strict=True), (), (), ()][:3]
    )

    def some(names: Counter[str]) -> str:
        return ", ".join(name for name, _ in names.most_common(2)) + (" and more" if len(names) > 2 else "")

    classes = Counter({name.rpartition(".")[2]: count for name, count in errors.items()})
    return f"{some(classes)} in {some(tasks)}" + (f", for {some(parts)}" if parts else "")


def start(
    runtime: Runtime,
    members: Iterable[tuple[str, int]],
    rate: float | None,
    by: str,
    title: str,
    queue: str | None = None,
    batch_id: str | None = None,
) -> tuple[RequeueBatch | None, int]:
    """Store a batch of these job ids and generations, for a dispatcher to run. None if it would have no members.

    It leaves out the rows that another batch is to send. Those of another environment are for the caller to leave out.
    """
    now, rate = time.time(), None if rate is None else check_rate(rate)
    batch = Batch(
        id=batch_id or uuid4().hex[:12],
        status="",
        title=one_line(title, 255),
        by=one_line(by, 255),
        created=now,
        rate=rate,
        environment=runtime.scope.environment,
        queue=check_queue(runtime, queue),
    )
    total = runtime.batches.create(pacing.restarted(batch, now), members)
    if total:
        pace = f"{count_of(total)}, " + (f"at {rate:g} a second" if rate else "all at once")
        activity.note(runtime, by, "started", f"the requeue of {batch.title}", pace, batch.id)
    return RequeueBatch(runtime, batch.id) if total else None, total


def run_batches(runtime: Runtime) -> float:
    """The leader's duty: take the step of each batch that is due one."""
    own = (batch for batch in runtime.batches.moving() if not runtime.scope.is_foreign(batch.environment))
    batches = [batch for batch in own if batch.format_version <= BATCH_FORMAT]
    due_times = [
        _step(runtime, batch) if batch.next_at <= time.time() else batch.next_at for batch in batches
    ]
    return min([_IDLE, *(due - time.time() for due in due_times)])


def _step(runtime: Runtime, before: Batch) -> float:
    """Send the next few jobs under a lease, and return when to look again. Repeating a step sends none twice."""
    store, started = runtime.batches, time.time()
    if not store.members(before.id, before.cursor, 1):
        store.save(replace(before, status=BatchStatus.DONE, note=""))
        return started + _LOOK_AGAIN
    if trouble := broker_trouble(runtime):
        # The jobs are silent because the broker is down, so this must not count as a stall.
        note = f"{trouble} The requeue goes on by itself when it is back."
        store.save(replace(before, note=note, stalled_since=None, next_at=started + _IDLE))
        return started + _IDLE
    batch, count = pacing.plan(replace(before, note=""), started)
    if batch.status == BatchStatus.PAUSED and batch.stalled_since and _has_parked_jobs(runtime):
        # Its jobs may be held, or be waiting for their retries. They report later, so keep waiting.
        batch, count = pacing.plan(replace(before, note="", stalled_since=None), started)
    if not count:
        if batch.status in MOVING and started - (batch.stalled_since or started) > _IDLE:
            batch = _with_why_it_waits(runtime, batch)
        _wait(runtime, before, batch)
        return started + _LOOK_AGAIN
    lease = started + _LEASE
    if not store.save(replace(batch, next_at=lease)):
        return started + _LOOK_AGAIN
    requeuer, cursor, sent = (
        Requeuer(runtime, batch.by, batch, batch.queue, any_environment=True),
        batch.cursor,
        0,
    )
    try:
        for member in store.members(batch.id, batch.cursor, count):
            if (fate := _send(requeuer, batch, member)) == Fate.PENDING:
                break
            cursor, sent = member.position, sent + (fate != Fate.SKIPPED)
            if time.time() > started + _LEASE / 2:
                break
    finally:
        next_at = started + (sent / batch.pace if batch.rate else 0)
        if cursor == batch.cursor:
            next_at += _LOOK_AGAIN
        while (current := store.get(batch.id)) and current.next_at == lease:  # a person may have paused it
            if store.save(replace(current, cursor=cursor, sent=current.sent + sent, next_at=next_at)):
                break
    return next_at


def _has_parked_jobs(runtime: Runtime) -> bool:
    return any(store.count() for store in runtime.parking)


def _with_why_it_waits(runtime: Runtime, batch: Batch) -> Batch:
    """If its first jobs or its next ones are held or parked, the batch says so, and looks less often."""
    members = (
        each for after in {0, batch.cursor} for each in runtime.batches.members(batch.id, after, pacing.TRIAL)
    )
    found = filter(None, (runtime.need_failures().get(member.job_id) for member in members))
    sample = [row for row in found if row.status != Status.RESOLVED]
    note = " ".join(cautions.of_pauses(runtime, sample))
    out = [parking_key_of(row) for row in sample if row.status == Status.REQUEUED]
    if not note and out and any(store.look_up(out) for store in runtime.parking):
        note = "Jobs that it has sent are waiting for a retry, or are held. It goes on when they have run."
    return replace(batch, note=note, next_at=time.time() + _IDLE) if note else batch


def _send(requeuer: Requeuer, batch: Batch, member: Member) -> Fate:
    """Requeue one member. Returns PENDING until the broker has taken it, even if its row says "requeued" already."""
    taken = requeuer.sent
    try:
        requeuer.requeue(member.job_id, member.generation, allowed=SENDABLE)
    except RequeueError:
        requeuer.runtime.batches.settle(batch.id, {member.position: (Fate.SKIPPED, "")})
        return Fate.SKIPPED
    if requeuer.sent > taken:
        return Fate.OUT
    return fate_of(batch, member, requeuer.runtime.need_failures().get(member.job_id))[0]


def _wait(runtime: Runtime, before: Batch, batch: Batch) -> None:
    now = time.time()
    ended = sum(batch.tally.get(fate, 0) for fate in (Fate.SUCCEEDED, Fate.FAILED, Fate.OTHERWISE))
    if batch.status in MOVING and ended >= batch.sent and now - (batch.stalled_since or now) > _SILENCE:
        batch = pacing.restarted(batch, now)  # a job that was discarded before it ran never reports
    if batch != before and runtime.batches.save(batch) and batch.status == BatchStatus.PAUSED:
        logger.warning("The requeue %s has paused. %s", batch.id, batch.note)
