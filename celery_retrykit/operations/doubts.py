"""What waits for a person because the database may be a copy, and their decision. `held_back.py` acts on it."""

from dataclasses import replace
from typing import NamedTuple

from celery_retrykit.operations import activity
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.batches import Batch, BatchStatus
from celery_retrykit.stores.continuity import Decision, Doubt, read_history
from celery_retrykit.text import count_of
from celery_retrykit.tracking.continuity import WHAT_TO_DO

#: The `send_at` of a requeue that is held back.
NEVER = 1e12
BATCH_NOTE = "Held back, since the database may be a copy or a backup."
ALL_ROWS = 1_000_000
_MOST_COUNTED = 1000


class HeldBack(NamedTuple):
    doubt: Doubt
    parked: int
    requeues: int
    batches: int
    #: The tracked jobs that are missing, have rows, and can go on once a person has confirmed the loss.
    missing: int

    @property
    def summary(self) -> str:
        counts = (
            (self.parked, "waiting or unsent job"),
            (self.requeues, "requeued job"),
            (self.batches, "batch requeue"),
            (self.missing, "missing job"),
        )
        found = ", ".join(count_of(count, noun) for count, noun in counts if count)
        more = " or more" if self.missing == _MOST_COUNTED else ""
        return f"Held back: {found}{more}." if found else "No job has been held back so far."

    @property
    def words(self) -> str:
        return f"{self.doubt.explanation} {self.summary} {WHAT_TO_DO}"


def held_back(runtime: Runtime) -> HeldBack | None:
    """What waits for a person. A loss that nobody saw needs one only if some job is missing."""
    if (database := runtime.database) is None:
        return None
    history = read_history(runtime.need_controls())
    if not (history and (doubt := history.doubt)) or doubt.decision:
        return None
    missing = len(database.tracked.unconfirmed(_MOST_COUNTED))
    if not doubt.holds_back:
        return HeldBack(doubt, 0, 0, 0, missing) if missing else None
    requeues = len(database.failures.unsent(NEVER, ALL_ROWS)) - len(
        database.failures.unsent(NEVER - 1, ALL_ROWS)
    )
    return HeldBack(
        doubt, database.parking.count_older(doubt.at), requeues, len(held_batches(runtime)), missing
    )


def decide(runtime: Runtime, doubt_at: float, decision: Decision, by: str) -> bool:
    """False if the doubt of that time, which the person has seen, is no longer open."""
    controls = runtime.need_controls()
    while (history := read_history(controls)) and (doubt := history.doubt):
        if doubt.at != doubt_at or doubt.decision:
            break
        if controls.save(history.but(doubt=replace(doubt, decision=decision, by=by))):
            verb = "released" if decision == Decision.SEND else "declined"
            activity.note(runtime, by, verb, "the jobs that were held back", doubt.explanation)
            return True
    return False


def held_batches(runtime: Runtime) -> list[Batch]:
    latest = own_batches(runtime, runtime.batches.latest(_MOST_COUNTED))
    return [each for each in latest if each.status == BatchStatus.PAUSED and each.note == BATCH_NOTE]


def own_batches(runtime: Runtime, batches: list[Batch]) -> list[Batch]:
    return [each for each in batches if not runtime.scope.is_foreign(each.environment)]
