"""What can come of a run. An outcome is a value: making one writes nothing and sends nothing."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from celery.exceptions import Ignore

from celery_retrykit.messages.header import Header
from celery_retrykit.messages.work import Ending, Report
from celery_retrykit.sending.message import OutgoingMessage


class RowChange(NamedTuple):
    ending: Ending
    #: The job's history and state, as the row is to have them.
    header: Header


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    #: What the attempt failed with.
    error: BaseException | None = None
    row: RowChange | None = None
    #: The message that replaces this one.
    next: OutgoingMessage | None = None
    #: The paced requeue that waits to hear how this attempt went.
    batch: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Succeeded(Outcome):
    """The job has a result. If it has an error too, the result is from its `recover`."""

    result: Any


@dataclass(frozen=True, slots=True, kw_only=True)
class Retrying(Outcome):
    """The job runs again in `wait` seconds: a retry, or a snooze."""

    wait: float
    #: What Celery's own `retry` raised. It has announced the next message too.
    signal: Exception | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Held(Outcome):
    """A guard refused the job. Unless there is a next message, the guard has parked it and will wake it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GaveUp(Outcome):
    error: BaseException
    #: The job's chord is not to hear of it, so that a requeue can still complete the chord.
    holds_chord: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Deferred(Outcome):
    """Celery has nothing to report now. What is left of the job is a later message, a row, or a report."""

    report: Report | None = None
    #: The result that goes with the report, in its stored form.
    result: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class LeftToCelery(Outcome):
    """The body raised `Ignore` or `Reject`, or Celery's own `retry` has sent a message."""

    signal: Exception


class Duplicate(Ignore):  # type: ignore[misc]
    """Another delivery of this job has run it, or is running it. This one ends with no trace."""


class Outage(NamedTuple):
    """Celery could not report a result for want of a server."""

    #: It could report that as a failure, so the server may be refusing this one result for good.
    may_be_refused: bool


class CeleryFailed(Exception):
    """Celery met an error of its own around the attempt: in `before_start`, or as it reported the outcome."""

    def __init__(
        self, error: BaseException, outage: Outage | None = None, next_steps_sent: bool = False
    ) -> None:
        self.error, self.outage = error, outage
        #: The job succeeded and its chain has gone on. All that failed was to store its result.
        self.next_steps_sent = next_steps_sent
