"""Why a job waits, and until when. A retry, a snooze, a schedule, a guard and a pause are all kinds of one wait."""

import math
import time
from dataclasses import dataclass
from enum import StrEnum

from celery_retrykit.policy.guards import GUARDS

#: Format 1 made a paused job due this many seconds after its place in the order.
PAUSE_IN_FORMAT_1 = 100 * 365 * 86400.0


class WaitKind(StrEnum):
    #: It is in the outbox, and its sender is about to publish it.
    UNSENT = "unsent"
    SCHEDULED = "scheduled"
    RETRY = "retry"
    SNOOZE = "snooze"
    #: A server that it needs is down, so it comes back to ask again.
    OUTAGE = "outage"
    #: The job is running, and this message checks on it later.
    RUNNING = "running"
    #: The job is over, and this message asks a worker to report that.
    CANCELLED = "cancelled"
    GUARD = "guard"
    PAUSE = "pause"
    #: An earlier job of its key has not ended.
    ORDER = "order"

    @property
    def is_report(self) -> bool:
        """The message only tells of a job, and does not run it."""
        return self in (WaitKind.RUNNING, WaitKind.CANCELLED)

    @property
    def is_hold(self) -> bool:
        return self in (WaitKind.GUARD, WaitKind.PAUSE, WaitKind.ORDER)

    @property
    def is_before_any_run(self) -> bool:
        return self in (WaitKind.UNSENT, WaitKind.SCHEDULED)

    @property
    def state(self) -> str:
        """The word by which people filter the waiting jobs."""
        return "held" if self.is_hold else self.value


@dataclass(frozen=True, slots=True)
class HeldBy:
    """The guard or the pause that holds a job. It wakes its jobs in the order of their places."""

    #: For people, such as "breaker payments[acme]".
    title: str
    #: These two are given to a store with the job. The store does not read them back.
    id: str = ""
    place: float = 0.0


@dataclass(frozen=True, slots=True)
class Wait:
    #: In seconds since the epoch. A guard's job is due when it would give up, and a paused job is never due: infinity.
    #: To wake a held job is to give it an earlier time.
    due: float = 0.0
    kind: WaitKind = WaitKind.RETRY
    held_by: HeldBy | None = None

    @property
    def seconds_left(self) -> float:
        return max(self.due - time.time(), 0.0)

    @property
    def why(self) -> str:
        """For people. No code should decide by it."""
        return self.held_by.title if self.held_by else self.kind.value


def stored_wait(due: float, why: str, kind: str | None) -> Wait:
    """From the fields that a store has. Format 1 has no `kind`."""
    if kind is None:
        first_word = why.partition(" ")[0]
        kind = WaitKind.GUARD if first_word in GUARDS else first_word
        if kind == WaitKind.PAUSE and due > time.time() + PAUSE_IN_FORMAT_1 / 2:
            due = math.inf
    try:
        known = WaitKind(kind)
    except ValueError:  # the job is damaged, or from a later release
        known = WaitKind.SCHEDULED
    return Wait(due, known, HeldBy(why) if known.is_hold else None)
