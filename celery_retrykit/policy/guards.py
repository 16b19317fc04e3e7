"""What a policy says about uniqueness and the four guards, which are in celery_retrykit.guards."""

import inspect
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from celery_retrykit.policy.durations import Duration
from celery_retrykit.policy.errors import PolicyError, blame, brief, suggest
from celery_retrykit.policy.model import Count, Model, Name, NotBool, one_of
from celery_retrykit.policy.references import Function, load_function

GUARDS = ("idempotency", "concurrency", "breaker", "budget")

#: The fields of a policy that have a `key`.
KEYED = (*GUARDS, "unique")

#: True turns a guard on with its defaults, and False turns it off.
Switch = BeforeValidator(lambda value: {} if value is True else None if value is False else value)


class GuardSpec(Model):
    #: Tasks that give the same name share the guard. By default, the task's name.
    name: Name | None = None
    #: An argument's name, or a function of the task's arguments. Each of its values has a guard of its own.
    key: Function = None

    def loaded(self) -> Self:
        if not isinstance(self.key, str):
            return self
        with blame(key="key"):
            key = self.key.strip()
            return self.model_copy(update={"key": key if key.isidentifier() else load_function(key)})

    def check_key(self, signature: inspect.Signature) -> None:
        parameters = signature.parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        if isinstance(self.key, str) and self.key not in parameters and not takes_any:
            advice = suggest(self.key, parameters) if parameters else "The task takes none."
            raise PolicyError(f"{brief(self.key)} is not one of the arguments. {advice}", "key")


class BreakerSpec(GuardSpec):
    failure_rate: Annotated[float, Field(gt=0, le=1), NotBool] = 0.5
    window: Annotated[Count, Field(le=1000)] = 20
    min_calls: Count = 10
    open_for: Annotated[Duration, Field(gt=0)] = 30.0
    probes: Annotated[Count, Field(le=1000)] = 3

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_calls > self.window and "min_calls" in self.model_fields_set:
            problem = (
                f"{self.min_calls} is more than the window ({self.window}) holds. Lower it, or raise window."
            )
            raise PolicyError(problem, "min_calls")
        return self

    @property
    def calls_needed(self) -> int:
        """A window smaller than the default `min_calls` is judged once it is full."""
        return min(self.min_calls, self.window)


class BudgetSpec(GuardSpec):
    ratio: Annotated[float, Field(ge=0, le=1000), NotBool] = 0.2
    min_per_second: Annotated[float, Field(ge=0, le=1e6), NotBool] = 1.0


class ConcurrencySpec(GuardSpec):
    limit: Count


class IdempotencySpec(GuardSpec):
    ttl: Annotated[Duration, Field(gt=0)] = 86400.0


class UniqueSpec(GuardSpec):
    """It acts where a job is sent, and not where it runs. With no `key`, all the arguments are the key."""

    ttl: Annotated[Duration, Field(gt=0)] = 3600.0
    on_conflict: Annotated[str, one_of("drop", "replace")] = "drop"

    def __init__(self, **fields: Any) -> None:
        super().__init__(**{"ttl" if name == "for" else name: value for name, value in fields.items()})

    @classmethod
    def advise(cls, key: str, value: object) -> str:
        return suggest(key, ["for", *cls.model_fields])
