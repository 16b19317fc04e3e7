"""Special treatment for some errors."""

from typing import TYPE_CHECKING, Annotated, Self

from pydantic import model_validator

from celery_retrykit.policy.backoff import AnyBackoff, BackoffLike
from celery_retrykit.policy.errors import PolicyError, blame
from celery_retrykit.policy.http import Statuses, StatusesLike
from celery_retrykit.policy.model import Count, Model, one_of
from celery_retrykit.policy.references import (
    Exceptions,
    ExceptionsLike,
    Function,
    Predicate,
    load_exception,
    load_unary,
)

_STOPS = ("give_up", "discard")
#: The errors that are not the policy's to retry, and the actions that a rule can still take on them.
_POSSIBLE_ACTIONS = {
    **dict.fromkeys(
        [
            f"celery_retrykit.policy.outcomes.{n}"
            for n in ("JobExpired", "HeldTooLong", "StateError", "GiveUp")
        ],
        _STOPS,
    ),
    "celery_retrykit.policy.outcomes.Discard": ("discard",),
    "celery_retrykit.policy.outcomes.Snooze": (),
    "celery_retrykit.policy.outcomes.RetryLater": (),
    **dict.fromkeys([f"celery.exceptions.{name}" for name in ("Ignore", "Reject", "Retry")], ()),
}


def _check_is_obeyed(cls: type[Exception], action: str) -> None:
    possible = _POSSIBLE_ACTIONS.get(f"{cls.__module__}.{cls.__qualname__}")
    if possible is not None and action not in possible:
        fix = f"Its action can only be {' or '.join(map(repr, possible))}." if possible else "Remove it."
        raise PolicyError(
            f"{cls.__name__} says by itself what follows, so {action!r} would be ignored. {fix}"
        )


class Rule(Model):
    """Applies `action` to an error that meets all of `on`, `status` and `when` that are given."""

    positional = ("on",)

    on: Exceptions | None = None
    status: Statuses | None = None
    when: Function = None
    action: Annotated[str, one_of("retry", "snooze", "give_up", "discard")] = "retry"
    max_attempts: Count | None = None
    backoff: AnyBackoff | None = None

    if TYPE_CHECKING:

        def __init__(
            self,
            on: ExceptionsLike | None = None,
            *,
            status: StatusesLike | None = None,
            when: Predicate | None = None,
            action: str = "retry",
            max_attempts: int | None = None,
            backoff: BackoffLike | None = None,
        ) -> None: ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not (self.on or self.status or self.when):
            raise PolicyError("a rule needs something to match. Give it 'on', 'status' or 'when'.")
        for key in ("max_attempts", "backoff"):
            if self.action in ("give_up", "discard") and getattr(self, key) is not None:
                raise PolicyError(f"has no effect with the action {self.action!r}. Remove it.", key)
        return self

    def loaded(self) -> Self:
        with blame(key="on"):
            on = self.on and tuple(map(load_exception, self.on))
            for cls in on or ():
                _check_is_obeyed(cls, self.action)
        with blame(key="when"):
            when = self.when and load_unary(self.when)
        with blame(key="backoff"):
            backoff = self.backoff and self.backoff.loaded()
        return self.model_copy(update={"on": on, "when": when, "backoff": backoff})
