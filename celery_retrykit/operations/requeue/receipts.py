"""What has come of a batch's own sends. Each job's fate is read from its row's history, and kept once it is final."""

import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from celery_retrykit.operations.requeue import pacing
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.batches import (
    BATCH_FORMAT,
    SENDABLE,
    UNFINISHED,
    Batch,
    BatchStatus,
    Fate,
    Member,
)
from celery_retrykit.stores.failures import CANCELLED, Row

_ENDS = {
    "resolved": Fate.SUCCEEDED,
    "gave_up": Fate.FAILED,
    "not_sent": Fate.SKIPPED,
    **dict.fromkeys(("requeued", "recovered", "discarded", "revoked", CANCELLED), Fate.OTHERWISE),
}
_REVIEWED = 50
_REVIEW_EVERY = 3.0


@dataclass(frozen=True)
class Receipt:
    """What has come of the jobs that a batch sent. What happens to them after that is not in it."""

    succeeded: int
    #: By error class.
    failed_again: dict[str, int]
    #: Taken by the broker, and queued, running or between attempts.
    waiting: int
    not_sent: int
    #: Discarded, cancelled or recovered after they were sent.
    otherwise: int

    @property
    def sent(self) -> int:
        return self.succeeded + sum(self.failed_again.values()) + self.waiting + self.otherwise


def fate_of(batch: Batch, member: Member, row: Row | None) -> tuple[Fate, str]:
    """Read from the row's history what came of the batch's requeue. If it failed again, also give the error class."""
    if row is None:
        return Fate.SKIPPED, ""
    if row.generation <= member.generation:
        return Fate.PENDING if row.state in SENDABLE else Fate.SKIPPED, ""
    requeues = [index for index, event in enumerate(row.history) if event["event"] == "requeued"]
    if (nth_last := row.generation - member.generation) > len(requeues):
        return Fate.OTHERWISE, ""
    requeue, *since = row.history[requeues[-nth_last] :]
    if not _is_by(batch, member, requeue):
        return Fate.SKIPPED, ""
    for event, following in zip(since, [*since[1:], {}], strict=False):
        if fate := _ENDS.get(event["event"]):
            if event.get("unsent"):
                return Fate.SKIPPED, ""
            if fate == Fate.FAILED and following.get("event") == "recovered":
                return Fate.OTHERWISE, ""
            return fate, event.get("error_type", "") if fate == Fate.FAILED else ""
    return Fate.PENDING if row.send_at is not None else Fate.OUT, ""


def _is_by(batch: Batch, member: Member, requeue: dict[str, Any]) -> bool:
    """Whether this entry of a row's history is the batch's own requeue of it."""
    if "batch" in requeue:
        return bool(requeue["batch"] == batch.id)
    # In histories that version 0.1 wrote, a batch with no rate has not left its id.
    return batch.rate is None and member.position <= batch.cursor and requeue.get("by", "") == batch.by


def review(runtime: Runtime, batch: Batch) -> Receipt:
    """Bring the batch's fates up to date. End it if it has nothing left to send, and resume it if all is well."""
    store = runtime.batches
    after, has_unsent = None if batch.is_settled else 0, False
    while after is not None:
        members, after = store.unsettled(batch.id, after)
        fates = {member.position: fate_of(batch, member, row) for member, row in members}
        has_unsent |= any(row and row.send_at and not fates[member.position][0] for member, row in members)
        store.settle(batch.id, {position: fate for position, fate in fates.items() if fate[0]})
    counts: Counter[str] = Counter()
    errors: Counter[str] = Counter()
    for fate, error, jobs in store.shares(batch.id):
        counts[fate] += jobs
        if fate == Fate.FAILED:
            errors[error] += jobs
    _keep_tally(runtime, batch, counts, has_unsent)
    return Receipt(
        succeeded=counts[Fate.SUCCEEDED],
        failed_again=dict((+errors).most_common()),
        waiting=counts[Fate.OUT],
        not_sent=counts[Fate.PENDING] + counts[Fate.SKIPPED],
        otherwise=counts[Fate.OTHERWISE],
    )


def _keep_tally(runtime: Runtime, seen: Batch, counts: Counter[str], has_unsent: bool) -> None:
    # If the batch was cancelled during a step, that step may go on sending until its lease ends.
    was_over = seen.status not in UNFINISHED and (seen.next_at <= time.time() or not counts[Fate.PENDING])
    if (batch := runtime.batches.get(seen.id)) is None or batch.format_version > BATCH_FORMAT:
        return
    tally = {str(fate or "pending"): count for fate, count in counts.items()}
    new = replace(
        batch, tally=tally, is_settled=batch.is_settled or (was_over and not (counts[Fate.OUT] or has_unsent))
    )
    if batch.status in UNFINISHED and not counts[Fate.PENDING]:
        new = replace(new, status=BatchStatus.DONE, note="")
    elif batch.sent == seen.sent and pacing.was_too_hasty(new):
        new = pacing.restarted(new, time.time())
    if new != batch:
        runtime.batches.save(new)


def review_batches(runtime: Runtime) -> float:
    """The leader's duty, so that a receipt is quick to show, and outlasts its rows."""
    started = time.monotonic()
    for batch in runtime.batches.latest(_REVIEWED):
        if not batch.is_settled:
            review(runtime, batch)
    return max(_REVIEW_EVERY, 10 * (time.monotonic() - started))
