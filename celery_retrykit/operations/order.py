"""The lines of ordered jobs, as people see them."""

from collections.abc import Sequence
from dataclasses import dataclass

from celery_retrykit.jobs import turns
from celery_retrykit.jobs.whereabouts import Sighting, Where, where_are
from celery_retrykit.messages.header import Header
from celery_retrykit.operations import activity
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.turns import StoredTurn
from celery_retrykit.text import count_of


@dataclass(frozen=True)
class Ahead:
    """What a job that is held for its turn waits for."""

    count: int
    first: StoredTurn
    where: Where

    @property
    def is_lost_from_sight(self) -> bool:
        return self.where is Where.UNKNOWN

    @property
    def words(self) -> str:
        ahead = f"{count_of(self.count, 'earlier job')} of its key must end first."
        if self.where is Where.FAILED:
            return f"{ahead} The first has given up. Requeue it or discard it."
        if self.is_lost_from_sight:
            return f"{ahead} The first is not tracked. It may be queued or running, or the broker may have lost it."
        return ahead


def ahead_of(runtime: Runtime, header: Header) -> Ahead | None:
    if not (header.turn and runtime.database):
        return None
    store = runtime.database.turns
    if (first := store.first(header.turn.line)) is None or first.id == header.turn.id:
        return None
    (where,) = where_are(runtime, [Sighting(first.job, first.task_id, first.changed)])
    return Ahead(store.count_ahead(header.turn.id), first, where)


def stop_waiting(runtime: Runtime, header: Header, turn_id: str, by: str) -> bool:
    """Stop waiting for that first job, if it is still out of sight. Should it turn up, it goes to the end."""
    ahead = ahead_of(runtime, header)
    if not (
        ahead and ahead.is_lost_from_sight and ahead.first.id == turn_id and runtime.database and header.turn
    ):
        return False
    runtime.database.turns.remove(turn_id)
    turns.wake_first(runtime, header.turn.line)
    activity.note(
        runtime, by, "stopped waiting for", f"the ordered job {ahead.first.task_id}", ref=header.job
    )
    return True


def count_behind(runtime: Runtime, fingerprints: Sequence[str]) -> dict[str, int]:
    """For each incident that holds up ordered jobs, how many those are."""
    return runtime.database.turns.count_behind(fingerprints) if runtime.database else {}


def count_after(runtime: Runtime, header: Header) -> int:
    """The jobs that wait behind this failed one."""
    return runtime.database.turns.count_after(header.turn.id) if header.turn and runtime.database else 0


def behind_in_words(count: int) -> str:
    return f"{count_of(count, 'later job')} {'waits' if count == 1 else 'wait'} behind it, to keep the order."
