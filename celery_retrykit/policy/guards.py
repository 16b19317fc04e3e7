"""What a policy says about uniqueness, order and the guards, which are in celery_retrykit.guards."""

import inspect
import re
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from celery_retrykit.policy.durations import Duration, to_seconds
from celery_retrykit.policy.errors import PolicyError, blame, brief, suggest
from celery_retrykit.policy.model import Count, Model, Name, NotBool, one_of
from celery_retrykit.policy.references import Function, load_function

GUARDS = ("idempotency", "concurrency", "breaker", "budget", "rate")
#: The fields of a policy that have a `key`.
KEYED = (*GUARDS, "unique", "ordered")

#: The guards whose key says whom a job is for, and not which job it is.
SHARED_BY_KEY = ("breaker", "rate", "concurrency", "budget")
#: Starts a `label` that names a header.
HEADER_LABEL = "header:"

#: True turns a guard on with its defaults, and False turns it off.
Switch = BeforeValidator(lambda value: {} if value is True else None if value is False else value)


def load_key(key: object) -> object:
    """An argument's name stays as it is, and a dotted path becomes its function."""
    if not isinstance(key, str):
        return key
    return key.strip() if key.strip().isidentifier() else load_function(key)


def load_label(label: object) -> object:
    if not (isinstance(label, str) and label.strip().lower().startswith(HEADER_LABEL)):
        return load_key(label)
    if not (header := label.partition(":")[2].strip()):
        raise PolicyError("names no header. Write it as in 'header:tenant'.")
    return HEADER_LABEL + header


def check_key(key: object, signature: inspect.Signature) -> None:
    parameters = signature.parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    if isinstance(key, str) and key not in parameters and not (takes_any or key.startswith(HEADER_LABEL)):
        advice = suggest(key, parameters) if parameters else "The task takes none."
        raise PolicyError(f"{brief(key)} is not one of the arguments. {advice}")


class GuardSpec(Model):
    #: Tasks that give the same name share the guard. By default, the task's name.
    name: Name | None = None
    #: An argument's name, or a function of the task's arguments. Each of its values has a guard of its own.
    key: Function = None

    def loaded(self) -> Self:
        with blame(key="key"):
            return self.model_copy(update={"key": load_key(self.key)}) if self.key else self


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


_RATE = re.compile(r"(\d{1,3}(?:[,_]\d{3})+|\d{1,9}(?:\.\d{1,9})?) ?(?:/|per ) ?(.{1,30})")


def count_and_period(rate: object) -> tuple[float, float]:
    found = _RATE.fullmatch(" ".join(str(rate).lower().split()))
    with suppress(PolicyError):
        if found and any(map(str.isalpha, period := found[2])):
            count = float(re.sub("[,_]", "", found[1]))
            seconds = to_seconds(period if period[0].isdigit() else f"1{period}")
            if count > 0 and seconds > 0 and 1 / 86400 / 366 <= count / seconds <= 100_000:
                return count, seconds
    raise PolicyError(
        f"{brief(rate)} is not a rate. Write one such as '20/s', '600/m', '10000/d' or '5/10s'."
    )


def _to_rate(value: object) -> str:
    count_and_period(value)
    return str(value).strip()


class RateSpec(GuardSpec):
    limit: Annotated[str, BeforeValidator(_to_rate)]
    burst: Annotated[Count, Field(le=1_000_000)] = 1


def as_rate_fields(value: object) -> object:
    """`"20/s"` stands for `{"limit": "20/s"}`."""
    return {"limit": value} if isinstance(value, str | int | float) and not isinstance(value, bool) else value


class AutoRequeueSpec(Model):
    within: Annotated[Duration, Field(gt=0)] = 3 * 86400.0
    times: Annotated[Count, Field(le=100)] = 3
    rate: Annotated[float, Field(ge=0.001, le=10_000), NotBool] = 10.0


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


class OrderedSpec(GuardSpec):
    """The jobs of one key run one at a time, in the order of their sends. With no `key`, that is all the jobs."""

    on_give_up: Annotated[str, one_of("hold", "skip")] = "hold"


def as_ordered_fields(value: object) -> object:
    """`"customer_id"` stands for `{"key": "customer_id"}`."""
    return {"key": value} if isinstance(value, str) or callable(value) else value
