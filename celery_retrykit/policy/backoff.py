"""How long to wait after a failed attempt."""

import builtins
import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from celery_retrykit.policy.durations import LONGEST, Duration, DurationLike, in_words, to_seconds
from celery_retrykit.policy.errors import PolicyError, blame, brief, suggest
from celery_retrykit.policy.model import Model, NotBool, keywords
from celery_retrykit.policy.progress import Progress
from celery_retrykit.policy.references import Function, load_function, load_unary

_JITTERS = ("full", "equal", "decorrelated")


def _to_jitter(value: Any) -> float | str:
    word = str(value).strip().lower()
    if word in _JITTERS:
        return word
    try:
        fraction = float(word[:-1]) / 100 if word.endswith("%") else float(word)
    except ValueError:
        fraction = math.nan
    if not 0 <= fraction <= 1:
        raise PolicyError(
            f"{brief(value)} is neither a fraction from 0 to 1 nor a kind of jitter. {suggest(value, _JITTERS)}"
        )
    return fraction


Jitter = Annotated[float | str, BeforeValidator(_to_jitter)]


class Backoff(Model):
    #: The backoff's `type` in settings.
    kind: ClassVar[str]

    def plain(self, n: int, context: Progress) -> float:
        """The wait after failed attempt `n`, without randomness."""
        raise NotImplementedError

    def wait(self, n: int, context: Progress, rng: random.Random) -> float:
        return self.plain(n, context)

    def span(self, n: int, context: Progress) -> tuple[float, float]:
        """The shortest and the longest that this wait can be."""
        return self.plain(n, context), self.plain(n, context)

    def loaded(self) -> Self:
        """The same backoff with its dotted paths imported."""
        return self


def _check_cap(key: str, first: float, cap: float | None) -> None:
    if cap is not None and first > cap:
        raise PolicyError(f"{in_words(first)} is above max ({in_words(cap)}). Lower it, or raise max.", key)


class Fixed(Backoff):
    """The same wait every time."""

    kind = "fixed"
    positional = ("delay",)

    delay: Duration

    if TYPE_CHECKING:

        def __init__(self, delay: DurationLike) -> None: ...

    def plain(self, n: int, context: Progress) -> float:
        return self.delay


class Linear(Backoff):
    """A wait that grows by `step` each time."""

    kind = "linear"
    positional = ("initial", "step", "max")

    initial: Duration
    step: Duration
    max: Duration | None = None

    if TYPE_CHECKING:

        def __init__(self, initial: DurationLike, step: DurationLike, max: DurationLike | None = None): ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_cap("initial", self.initial, self.max)
        return self

    def plain(self, n: int, context: Progress) -> float:
        steps = min(n - 1, 2**1000)  # any more does not fit a float
        return min(self.initial + steps * self.step, LONGEST if self.max is None else self.max)


class Exponential(Backoff):
    """A wait that is multiplied each time, up to `max`, and spread by `jitter`."""

    kind = "exponential"
    positional = ("initial", "multiplier", "max", "jitter")

    initial: Duration = 1.0
    multiplier: Annotated[float, Field(ge=1), NotBool] = 2.0
    max: Duration | None = 3600.0
    jitter: Jitter = 0.2

    if TYPE_CHECKING:

        def __init__(
            self,
            initial: DurationLike = 1,
            multiplier: float = 2,
            max: DurationLike | None = "1h",
            jitter: float | str = 0.2,
        ) -> None: ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_cap("initial", self.initial, self.max)
        return self

    @property
    def cap(self) -> float:
        return LONGEST if self.max is None else self.max

    def plain(self, n: int, context: Progress) -> float:
        if self.initial == 0 or self.multiplier == 1:
            return self.initial
        try:
            return min(self.initial * math.pow(self.multiplier, n - 1), self.cap)
        except OverflowError:
            return self.cap

    def wait(self, n: int, context: Progress, rng: random.Random) -> float:
        low, high = self.span(n, context)
        return min(rng.uniform(low, high), high)

    def span(self, n: int, context: Progress) -> tuple[float, float]:
        plain = self.plain(n, context)
        match self.jitter:
            case "full":
                low, high = 0.0, plain
            case "equal":
                low, high = plain / 2, plain
            case "decorrelated":
                low, high = self.initial, 3 * builtins.max(context.previous_wait, self.initial)
            case fraction:
                low, high = plain * (1 - float(fraction)), plain * (1 + float(fraction))
        # The range is cut before the draw, not after it, so that jobs at the cap stay spread out.
        return low, min(high, self.cap)


class Random(Backoff):
    """Any wait from `min` to `max`."""

    kind = "random"
    positional = ("min", "max")

    min: Duration
    max: Duration

    if TYPE_CHECKING:

        def __init__(self, min: DurationLike, max: DurationLike) -> None: ...

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_cap("min", self.min, self.max)
        return self

    def plain(self, n: int, context: Progress) -> float:
        return (self.min + self.max) / 2

    def wait(self, n: int, context: Progress, rng: random.Random) -> float:
        return min(rng.uniform(self.min, self.max), self.max)

    def span(self, n: int, context: Progress) -> tuple[float, float]:
        return self.min, self.max


class Steps(Backoff):
    """The listed waits in turn; the last one repeats."""

    kind = "steps"
    positional = ("delays",)

    delays: Annotated[tuple[Duration, ...], Field(min_length=1)]

    if TYPE_CHECKING:

        def __init__(self, delays: Sequence[DurationLike]) -> None: ...

    def plain(self, n: int, context: Progress) -> float:
        return self.delays[min(n, len(self.delays)) - 1]


class Computed(Backoff):
    """Whatever a function of the context answers."""

    kind = "function"
    positional = ("path",)

    path: Function

    if TYPE_CHECKING:

        def __init__(self, path: str | Callable[[Any], DurationLike]) -> None: ...

    def plain(self, n: int, context: Progress) -> float:
        return to_seconds(load_function(self.path)(context))

    def loaded(self) -> Self:
        with blame(key="path"):
            return self.model_copy(update={"path": load_unary(self.path)})


_KINDS: dict[str, type[Backoff]] = {
    cls.kind: cls for cls in (Fixed, Linear, Exponential, Random, Steps, Computed)
}


def kind_of(fields: Mapping[str, Any]) -> str:
    return str(fields.get("type", Exponential.kind)).strip().lower()


def to_backoff(value: Any) -> Backoff:
    if isinstance(value, Backoff):
        return value
    if isinstance(value, Mapping):
        if (cls := _KINDS.get(kind_of(value))) is None:
            raise PolicyError(
                f"{brief(value['type'])} is not valid. {suggest(value['type'], _KINDS)}", "type"
            )
        return cls(**{key: item for key, item in keywords(value).items() if key != "type"})
    if isinstance(value, list | tuple):
        return Steps(value)
    if isinstance(value, type) and issubclass(value, Backoff):
        raise PolicyError(f"{value.__name__} is the class itself. Call it: {value.__name__}(...).")
    if isinstance(value, str) and value.strip().lower() in _KINDS:
        raise PolicyError(f"{brief(value)} is a type. Write {{'type': {brief(value)}}}, with its options.")
    if callable(value):
        return Computed(value)
    return Fixed(to_seconds(value))


BackoffLike = (
    Backoff | DurationLike | Sequence[DurationLike] | Mapping[str, Any] | Callable[[Any], DurationLike]
)
AnyBackoff = Annotated[Backoff, BeforeValidator(to_backoff)]
