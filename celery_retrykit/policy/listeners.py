"""Observers of a job's attempts."""

import inspect
from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

from celery_retrykit.policy.context import RetryContext
from celery_retrykit.policy.errors import PolicyError, brief
from celery_retrykit.policy.model import Listed
from celery_retrykit.policy.references import load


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


Listeners = Annotated[tuple[Any, ...], Listed]
_EVENTS = [name for name in vars(RetryListener) if name.startswith("on_")]


def load_listeners(references: Iterable[object]) -> tuple[object, ...]:
    return tuple(map(_load_listener, references))


def _load_listener(reference: object) -> object:
    listener = load(reference)
    methods = [getattr(listener, event) for event in _EVENTS if hasattr(listener, event)]
    if not methods:
        raise PolicyError(f"{brief(reference)} is not a listener. Subclass RetryListener.")
    if any(map(inspect.iscoroutinefunction, methods)):
        raise PolicyError(f"{brief(reference)} has an async method, which would never be awaited.")
    try:
        return listener() if isinstance(listener, type) else listener
    except Exception as error:
        raise PolicyError(f"cannot construct {brief(reference)} ({error}). Give an instance.") from None
