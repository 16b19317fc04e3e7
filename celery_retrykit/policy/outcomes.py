"""The exceptions by which code steers its own retries, and those that retrykit raises for it."""

from typing import Any

from celery_retrykit.policy.durations import DurationLike, to_seconds
from celery_retrykit.policy.errors import brief


class RetryLater(Exception):
    """Retry after `delay`, or after the policy's backoff. This spends an attempt."""

    #: A limit that replaces the policy's for this one decision.
    max_attempts: int | None = None
    #: What `self.retry()` was given in place of an error.
    note = ""

    def __init__(self, delay: DurationLike | None = None) -> None:
        self.delay = None if delay is None else to_seconds(delay)
        super().__init__(self.delay)

    def __str__(self) -> str:
        return self.note or "asked to be retried"


class Snooze(Exception):
    """Run again after `delay`. This spends no attempt, and is bounded by the policy's `max_hold`."""

    def __init__(self, delay: DurationLike) -> None:
        self.delay = to_seconds(delay)
        super().__init__(self.delay)

    def __str__(self) -> str:
        return f"asked to wait {self.delay:g} s"


class GiveUp(Exception):
    """Give up now, whatever attempts are left."""


class Discard(Exception):
    """End as a failure, and keep no row."""


class BadResult(Exception):
    """An attempt returned a value for which `retry_on_result` is true."""

    def __init__(self, result: Any) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return f"returned {brief(self.result)}"


class RetriesExhausted(Exception):
    """The last attempt still returned a bad result, which is in `result`."""

    def __init__(self, message: str = "", result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class BreakerOpen(Exception):
    """An inline call was not made, because its breaker is open."""


class HeldTooLong(Exception):
    """A guard held the job for as long as its policy allows."""


class JobExpired(Exception):
    """The job reached a worker after its `expires`."""


class StateError(Exception):
    """`context.state` cannot travel to the next attempt."""
