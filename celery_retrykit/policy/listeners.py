"""Observers of a job's attempts."""

from typing import NamedTuple

from celery_retrykit.policy.retry_policy import RetryContext


class BreakerChange(NamedTuple):
    name: str
    key: str | None
    #: "closed", "open" or "half_open".
    old: str
    new: str


class RetryListener:
    """Define any of these methods. One that raises is logged, and changes nothing."""

    def on_start(self, context: RetryContext) -> None:
        """The job's first attempt is about to run."""

    def on_error(self, context: RetryContext) -> None:
        """An attempt failed with `context.last_error`."""

    def on_retry(self, context: RetryContext) -> None:
        """Another attempt follows in `context.next_wait` seconds."""

    def on_success(self, context: RetryContext) -> None:
        """An attempt succeeded."""

    def on_give_up(self, context: RetryContext) -> None:
        """No attempt follows, for `context.reason`."""

    def on_close(self, context: RetryContext) -> None:
        """The job is over, either way."""

    def on_breaker_change(self, change: BreakerChange) -> None:
        """A breaker changed its state. Only the process that changed it hears of it."""
