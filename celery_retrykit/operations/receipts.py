"""What has come of a batch's own sends. Each job's fate is read from its row's history, and kept once it is final."""

import time
from collections import Counter
from dataclasses import dataclass, replace

from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.batches import BATCH_FORMAT, UNFINISHED, Batch, BatchStatus, Fate, Member
from celery_retrykit.stores.failures import CANCELLED, Row, Status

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
    """And the class of the error, for a job that failed again."""
    if row is None:
        return Fate.SKIPPED, ""
    if row.generation <= member.generation:
        return Fate.PENDING if row.status == Status.FAILED else Fate.SKIPPED, ""
    requeues = [index for index, event in enumerate(row.history) if event["event"] == "requeued"]
    if (nth_last := row.generation - member.generation) > len(requeues):
        return Fate.OTHERWISE, ""
    requeue, *since = row.history[requeues[-nth_last] :]
    # In the first two releases, a batch with no rate does not leave its id.
    is_unsigned = batch.rate is None and "batch" not in requeue and member.position <= batch.cursor
    if requeue.get("batch") != batch.id and not (is_unsigned and requeue.get("by", "") == batch.by):
        return Fate.SKIPPED, ""
    for event, following in zip(since, [*since[1:], {}], strict=False):
        if fate := _ENDS.get(event["event"]):
            fate = Fate.OTHERWISE if fate == Fate.FAILED and following.get("event") == "recovered" else fate
            return Fate.SKIPPED if event.get("unsent") else fate, event.get("error_type", "") * (
                fate == Fate.FAILED
            )
    return Fate.PENDING if row.send_at is not None else Fate.OUT, ""


def review(runtime: Runtime, batch: Batch) -> Receipt:
    """Bring the batch's fates up to date, and end it if it has nothing left to send."""
    store = runtime.batches
    after, is_owed = None if batch.is_settled else 0, False
    while after is not None:
        members, after = store.unsettled(batch.id, after)
        fates = {member.position: fate_of(batch, member, row) for member, row in members}
        is_owed |= any(row and row.send_at and not fates[member.position][0] for member, row in members)
        store.settle(batch.id, {position: fate for position, fate in fates.items() if fate[0]})
    counts: Counter[str] = Counter()
    errors: Counter[str] = Counter()
    for fate, error, jobs in store.shares(batch.id):
        counts[fate] += jobs
        errors[error] += jobs * (fate == Fate.FAILED)
    _keep_tally(runtime, batch, counts, is_owed)
    return Receipt(
        succeeded=counts[Fate.SUCCEEDED],
        failed_again=dict((+errors).most_common()),
        waiting=counts[Fate.OUT],
        not_sent=counts[Fate.PENDING] + counts[Fate.SKIPPED],
        otherwise=counts[Fate.OTHERWISE],
    )


def _keep_tally(runtime: Runtime, seen: Batch, counts: Counter[str], is_owed: bool) -> None:
    # A step that was under way as the batch was cancelled may still send, until its lease ends.
    was_over = seen.status not in UNFINISHED and (seen.next_at <= time.time() or not counts[Fate.PENDING])
    if (batch := runtime.batches.get(seen.id)) is None or batch.format_version > BATCH_FORMAT:
        return
    tally = {str(fate or "pending"): count for fate, count in counts.items()}
    new = replace(
        batch, tally=tally, is_settled=batch.is_settled or (was_over and not (counts[Fate.OUT] or is_owed))
    )
    if batch.status in UNFINISHED and not counts[Fate.PENDING]:
        new = replace(new, status=BatchStatus.DONE, note="")
    if new != batch:
        runtime.batches.save(new)


def review_batches(runtime: Runtime) -> float:
    """The dispatcher's duty, so that a receipt is quick to show, and outlasts its rows."""
    started = time.monotonic()
    for batch in runtime.batches.latest(_REVIEWED):
        if not batch.is_settled:
            review(runtime, batch)
    return max(_REVIEW_EVERY, 10 * (time.monotonic() - started))
