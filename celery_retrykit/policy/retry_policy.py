"""The policy: everything that a team can say about retrying."""

from collections.abc import Callable, Iterable, Mapping
from inspect import Signature
from itertools import count, islice
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from celery_retrykit.policy.backoff import AnyBackoff, BackoffLike, Exponential
from celery_retrykit.policy.durations import Duration, DurationLike
from celery_retrykit.policy.errors import PolicyError, blame, brief
from celery_retrykit.policy.guards import (
    GUARDS,
    KEYED,
    AutoRequeueSpec,
    BreakerSpec,
    BudgetSpec,
    ConcurrencySpec,
    IdempotencySpec,
    OrderedSpec,
    RateSpec,
    Switch,
    UniqueSpec,
    as_ordered_fields,
    as_rate_fields,
    check_key,
    load_label,
)
from celery_retrykit.policy.http import Statuses, StatusesLike
from celery_retrykit.policy.model import Count, Listed, Model, Name, Names, one_of
from celery_retrykit.policy.progress import Progress
from celery_retrykit.policy.references import (
    Exceptions,
    ExceptionsLike,
    Function,
    Listeners,
    Predicate,
    load_exception,
    load_listeners,
    load_unary,
)
from celery_retrykit.policy.rules import Rule

#: The fields that mean nothing without a worker.
WORKER_ONLY = (
    "on_give_up",
    "retry_queue",
    "on_crash",
    "max_crashes",
    "hold_chord",
    "concurrency",
    "idempotency",
    "unique",
    "ordered",
    "label",
    "auto_requeue",
)

_RuleLike = Rule | Mapping[str, Any]
_GuardLike = Mapping[str, Any] | bool | None

_CELERY_NAMES = {
    "autoretry_for": "retry_on",
    "dont_autoretry_for": "never_retry_on",
    "retry_backoff": "backoff",
    "retry_backoff_max": "backoff",
    "retry_jitter": "backoff",
    "default_retry_delay": "backoff",
    "countdown": "backoff",
}


class RetryPolicy(Model):
    """When to retry, how long to wait, and what to do on giving up. The manual has every field."""

    max_attempts: Count | None = 16
    max_elapsed: Duration | None = None
    backoff: AnyBackoff = Exponential()
    retry_on: Exceptions = (Exception,)
    never_retry_on: Exceptions = ()
    match_causes: bool = False
    retry_if: Function = None
    retry_on_status: Statuses | None = None
    retry_after: bool = True
    max_retry_after: Duration = 6 * 3600.0
    retry_on_result: Function = None
    fail_on_result: bool = True
    rules: Annotated[tuple[Rule, ...], Listed] = ()
    on_give_up: Annotated[str, one_of("store", "discard")] = "store"
    retry_queue: Name | None = None
    on_crash: Annotated[str, one_of("retry", "give_up")] = "retry"
    max_crashes: Count = 3
    max_hold: Duration = 3 * 86400.0
    hold_chord: bool = False
    breaker: Annotated[BreakerSpec | None, Switch] = None
    budget: Annotated[BudgetSpec | None, Switch] = None
    concurrency: Annotated[ConcurrencySpec | None, Switch] = None
    idempotency: Annotated[IdempotencySpec | None, Switch] = None
    rate: Annotated[RateSpec | None, BeforeValidator(as_rate_fields), Switch] = None
    unique: Annotated[UniqueSpec | None, Switch] = None
    ordered: Annotated[OrderedSpec | None, BeforeValidator(as_ordered_fields), Switch] = None
    auto_requeue: Annotated[AutoRequeueSpec | None, Switch] = None
    label: Function = None
    listeners: Listeners = ()
    redact: Names = ()

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            max_attempts: int | None = 16,
            max_elapsed: DurationLike | None = None,
            backoff: BackoffLike = ...,
            retry_on: ExceptionsLike = ...,
            never_retry_on: ExceptionsLike = (),
            match_causes: bool = False,
            retry_if: Predicate | None = None,
            retry_on_status: StatusesLike | None = None,
            retry_after: bool = True,
            max_retry_after: DurationLike = "6h",
            retry_on_result: Predicate | None = None,
            fail_on_result: bool = True,
            rules: _RuleLike | Iterable[_RuleLike] = (),
            on_give_up: str = "store",
            retry_queue: str | None = None,
            on_crash: str = "retry",
            max_crashes: int = 3,
            max_hold: DurationLike = "3d",
            hold_chord: bool = False,
            breaker: BreakerSpec | _GuardLike = None,
            budget: BudgetSpec | _GuardLike = None,
            concurrency: ConcurrencySpec | _GuardLike = None,
            idempotency: IdempotencySpec | _GuardLike = None,
            rate: RateSpec | str | _GuardLike = None,
            unique: UniqueSpec | _GuardLike = None,
            ordered: OrderedSpec | str | Callable[..., object] | _GuardLike = None,
            auto_requeue: AutoRequeueSpec | _GuardLike = None,
            label: str | Callable[..., object] | None = None,
            listeners: object = (),
            redact: str | Iterable[str] = (),
        ) -> None: ...

    @classmethod
    def advise(cls, key: str, value: object) -> str:
        if key == "max_retries":
            total = value + 1 if isinstance(value, int) else value
            return f"Use max_attempts, which counts the first run too, so is one more: {brief(total)}."
        if key == "rate_limit":
            return "That is Celery's limit for each worker; 'rate' is one for all of them."
        if key in _CELERY_NAMES:
            return f"That is Celery's name; use {_CELERY_NAMES[key]!r}."
        if key in ("jitter", "initial", "multiplier", "delay"):
            return f"It belongs to the backoff: {{'backoff': {{{key!r}: ...}}}}."
        if key in ("recover", "on_error"):
            return "It is an option of the task or the Retrier, not of the policy."
        if key == "extends":
            return "A RetryPolicy object stands alone; write the policy as a dict to extend another."
        return super().advise(key, value)

    @model_validator(mode="after")
    def _check(self) -> Self:
        for cls in self.never_retry_on:
            if cls in self.retry_on:
                raise PolicyError(f"{brief(cls)} is in retry_on too. Keep it in one list.", "never_retry_on")
        for key in ("hold_chord", "auto_requeue") if self.on_give_up == "discard" else ():
            if getattr(self, key):
                raise PolicyError("needs a row to requeue, so on_give_up must be 'store'.", key)
        return self

    @property
    def has_guards(self) -> bool:
        return any(map(vars(self).get, GUARDS))

    def check_keys(self, signature: Signature) -> None:
        """Refuse a guard's `key`, or a `label`, that names none of these arguments."""
        for kind in KEYED:
            if spec := getattr(self, kind):
                with blame(key=f"{kind}.key"):
                    check_key(spec.key, signature)
        with blame(key="label"):
            check_key(self.label, signature)

    def loaded(self) -> Self:
        """The same policy with every dotted path imported and checked."""
        fields = self.written()
        for key, value in fields.items():
            with blame(key=key):
                if key in ("retry_on", "never_retry_on"):
                    fields[key] = tuple(map(load_exception, value))
                elif key in ("retry_if", "retry_on_result"):
                    fields[key] = value and load_unary(value)
                elif key == "backoff" or key in KEYED:
                    fields[key] = value and value.loaded()
                elif key == "label":
                    fields[key] = load_label(value)
                elif key == "rules":
                    fields[key] = tuple(rule.loaded() for rule in value)
                elif key == "listeners":
                    fields[key] = load_listeners(value)
        return type(self)(**fields)

    def schedule(self, limit: int | None = None) -> list[float]:
        """The waits between attempts, in seconds and without jitter.

        At most `limit` of them; a policy with no `max_attempts` stops at 1,000 by default.
        """
        context = RetryContext(self, "", started=0.0)
        numbers = count(1) if self.max_attempts is None else range(1, self.max_attempts)
        waits: list[float] = []
        elapsed = 0.0
        for context.attempt in islice(numbers, 1000 if limit is self.max_attempts is None else limit):
            context.previous_wait = self.backoff.plain(context.attempt, context)
            elapsed += context.previous_wait
            if self.max_elapsed is not None and elapsed > self.max_elapsed:
                break
            waits.append(context.previous_wait)
        return waits


class RetryContext(Progress):
    """What a running attempt, a handler, a listener or a backoff function can know about its job."""

    def __init__(self, policy: RetryPolicy, task_name: str, started: float) -> None:
        self.policy = policy
        super().__init__(task_name, started)

    @property
    def is_last_attempt(self) -> bool:
        return self.policy.max_attempts is not None and self.counted_attempts >= self.policy.max_attempts
