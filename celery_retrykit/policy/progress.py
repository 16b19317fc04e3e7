"""How far a job has come: its attempts, errors, state, and the counters that decisions read."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from celery_retrykit.policy.durations import DurationLike
from celery_retrykit.policy.outcomes import RetryLater
from celery_retrykit.policy.resuming import Resumable


@dataclass(frozen=True, slots=True)
class Attempt:
    """One failed attempt. `wait` is the seconds until the next, or None if there was no next."""

    number: int
    failed_at: datetime
    error_type: str
    message: str
    wait: float | None = None


class Progress(Resumable):
    """The part of a RetryContext that does not depend on the policy."""

    #: The number of this attempt, from 1.
    attempt = 1
    #: The failed attempts so far: the first one, and the latest.
    history: tuple[Attempt, ...] = ()
    task_id: str | None = None
    #: The wait before the next run, once one is decided.
    next_wait: float | None = None
    #: Why the job gave up, once it has.
    reason: str | None = None

    # The counters that decisions read.
    crashes = 0
    #: The attempts before the job last made progress. They no longer count towards its limit.
    forgiven = 0
    held = paused = 0.0
    previous_wait = 0.0
    rule_counts: tuple[int, ...] = ()
    expires: float | None = None
    #: The server that the latest error was about.
    host = ""
    #: The guards that also limit inline retries inside this job.
    shared_guards: tuple[Any, ...] = ()
    asked: RetryLater | None = None

    #: Masks the job's secrets in a text.
    mask: Callable[[str], str] | None = None

    _error: BaseException | Callable[[], BaseException] | None = None

    def __init__(self, task_name: str, started: float) -> None:
        super().__init__()
        self.task_name = task_name
        self.started = started

    @property
    def counted_attempts(self) -> int:
        """The attempts since the job last made progress, with this one."""
        return self.attempt - self.forgiven

    def renew(self) -> None:
        """The job has made progress, so its limits start again. `max_elapsed` and `expires` do not."""
        self.forgiven, self.crashes, self.held, self.rule_counts = self.attempt - 1, 0, 0.0, ()

    @property
    def retry_count(self) -> int:
        return self.attempt - 1

    @property
    def first_attempt_at(self) -> datetime:
        return datetime.fromtimestamp(self.started, UTC)

    @property
    def last_error(self) -> BaseException | None:
        """The latest error. One from another process keeps its class and message, but no other attribute."""
        if self._error is not None and not isinstance(self._error, BaseException):
            self._error = self._error()
        return self._error

    @last_error.setter
    def last_error(self, error: BaseException | Callable[[], BaseException]) -> None:
        self._error = error

    def retry_later(self, delay: DurationLike | None = None) -> None:
        """Count this attempt as failed once it returns, and retry after `delay` or the policy's backoff."""
        self.asked = RetryLater(delay)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.task_name} attempt {self.attempt}>"
