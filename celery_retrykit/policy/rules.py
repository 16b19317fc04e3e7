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
        with blame(key="when"):
            when = self.when and load_unary(self.when)
        with blame(key="backoff"):
            backoff = self.backoff and self.backoff.loaded()
        return self.model_copy(update={"on": on, "when": when, "backoff": backoff})
