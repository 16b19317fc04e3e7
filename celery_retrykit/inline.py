"""Retrying in place, with no broker: `Retrier` and `@retry`."""

import asyncio
import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from types import CoroutineType
from typing import Any, ParamSpec, TypeVar, cast, overload

from celery.exceptions import SoftTimeLimitExceeded, TaskPredicate

from celery_retrykit.attempts import Attempts
from celery_retrykit.guards.gate import Gate, posts_for
from celery_retrykit.jobs.kit import get_kit
from celery_retrykit.policy.backoff import Fixed
from celery_retrykit.policy.context import RetryContext, active_context
from celery_retrykit.policy.decision import Again, Failure, Reason, Stop
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.policy.outcomes import BadResult, BreakerOpen
from celery_retrykit.policy.references import load
from celery_retrykit.policy.registry import PolicyLike
from celery_retrykit.policy.retry_policy import WORKER_ONLY, RetryPolicy
from celery_retrykit.redaction import Redactor, by_name, positional_names
from celery_retrykit.settings import Settings, get_settings

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
Handler = Callable[..., Any] | str

_DEFAULTS = {"max_attempts": 3, "backoff": Fixed(0.5)}

# Inside a task, these are addressed to the worker and say nothing about the call.
_FOR_THE_TASK = (TaskPredicate, SoftTimeLimitExceeded)

#: While this holds a list, waits are added to it instead of being slept. See `testing.no_waits`.
skipped_waits: list[list[float]] = []


class Retrier:
    """Calls a function again, in place, until it succeeds or the policy gives up.

    `recover(exc, *args, **kwargs)` answers for a call that gave up; `on_error` hears of each failure.
    """

    def __init__(
        self,
        policy: PolicyLike | None = None,
        *,
        recover: Handler | None = None,
        on_error: Handler | None = None,
    ) -> None:
        self._policy = {} if policy is None else policy
        self._recover = recover
        self._on_error = on_error
        self._built: tuple[Settings, RetryPolicy] | None = None
        if isinstance(policy, RetryPolicy | Mapping):
            _refuse_worker_fields(policy.written() if isinstance(policy, RetryPolicy) else policy)

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = _Call(self, function, args, kwargs)
        try:
            while call.may_run():
                try:
                    result = function(*args, **kwargs)
                except _FOR_THE_TASK:
                    raise
                except Exception as error:
                    wait = call.failed(Failure(error))
                else:
                    if (failure := call.judge_plain(result)) is None:
                        return call.succeed(result)
                    wait = call.failed(failure)
                time.sleep(wait)
            answer: T = call.end()
            return answer
        finally:
            call.close()

    async def acall(self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = _Call(self, function, args, kwargs)
        try:
            while call.may_run():
                try:
                    result = await function(*args, **kwargs)
                except _FOR_THE_TASK:
                    raise
                except Exception as error:
                    wait = call.failed(Failure(error))
                else:
                    if (failure := call.attempts.judge(result)) is None:
                        return call.succeed(result)
                    wait = call.failed(failure)
                await asyncio.sleep(wait)
            answer = call.end()
            return cast(T, await answer if inspect.isawaitable(answer) else answer)
        finally:
            call.close()

    def _policy_under(self, settings: Settings) -> RetryPolicy:
        if self._built is None or self._built[0] is not settings:
            fields = settings.registry.resolve_inline(self._policy).written()
            _refuse_worker_fields(fields)
            self._built = settings, RetryPolicy(**{**_DEFAULTS, **fields})
        return self._built[1]


def _refuse_worker_fields(fields: Mapping[str, object]) -> None:
    for key in WORKER_ONLY:
        if fields.get(key) not in (None, False):
            raise PolicyError("needs a worker, so it cannot work inline. Remove it, or use @durable.", key)


class _Call:
    """One call of a Retrier, whose context is the current one until `close`."""

    #: The seconds of waiting that `testing.no_waits` has skipped.
    skipped = 0.0
    ending: tuple[Stop, Failure] | None = None

    def __init__(
        self, retrier: Retrier, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        settings = get_settings()
        policy = retrier._policy_under(settings)
        self.recover, on_error = load(retrier._recover), load(retrier._on_error)
        self.args, self.kwargs = args, kwargs
        self.context = context = RetryContext(policy, _name_of(function), time.time())
        if outer := active_context.get():
            context.budgets = outer.budgets
        self.attempts = Attempts(
            context,
            settings,
            lambda: by_name(positional_names(_signature_of(function)), args, kwargs),
            on_error and (lambda error: on_error(error, *args, **kwargs)),
        )
        if policy.breaker or policy.budget:
            kit, signature = get_kit(), _signature_of(function)
            policy.check_keys(signature)
            redactor = Redactor(settings.REDACT + policy.redact)
            posts = posts_for(context, kit.guards or kit.local_guards, signature, args, kwargs, redactor)
            self.attempts.guard_by(Gate(posts, self.attempts.listeners))
        self.token = active_context.set(context)
        self.attempts.start()

    def may_run(self) -> bool:
        gate = self.attempts.gate
        if gate and not self.ending and gate.enter(first=self.context.last_error is None):
            self._stop_at_the_breaker(gate)
        return self.ending is None

    def judge_plain(self, result: object) -> Failure | None:
        if isinstance(result, CoroutineType):
            result.close()
            raise TypeError(f"{self.context.task_name} is async: use `await retrier.acall(...)`.")
        return self.attempts.judge(result)

    def succeed(self, result: T) -> T:
        if self.attempts.gate:
            self.attempts.gate.leave(failed=False)
        self.attempts.succeed()
        return result

    def failed(self, failure: Failure) -> float:
        """Decide what follows, and return the seconds to sleep before it."""
        decision = self.attempts.decide(failure, time.time() + self.skipped, self._veto)
        if isinstance(decision, Stop):
            self.ending = self.ending or (decision, failure)
            return 0.0
        self.attempts.retry(decision, failure.error)
        if not decision.spends_attempt:
            self.context.held += decision.wait
        if not skipped_waits:
            return decision.wait
        skipped_waits[-1].append(decision.wait)
        self.skipped += decision.wait
        return 0.0

    def end(self) -> Any:
        assert self.ending
        stop, failure = self.ending
        if self.attempts.accepts(failure):
            return self.succeed(cast(BadResult, failure.error).result)
        error = self.attempts.give_up(stop, failure.error)
        if self.recover is None or stop.discard:
            raise error
        return self.recover(error, *self.args, **self.kwargs)

    def close(self) -> None:
        try:
            if self.attempts.gate:
                self.attempts.gate.leave()
            self.attempts.close()
        finally:
            active_context.reset(self.token)

    def _veto(self, again: Again) -> Stop | None:
        """No sleep before a retry that the breaker would refuse, or that a budget does not cover."""
        if (gate := self.attempts.gate) and gate.shut_for > again.wait:
            return self._stop_at_the_breaker(gate)
        answers = (budget.ask("admit") for budget in self.context.budgets)
        return (
            Stop(Reason.EXHAUSTED) if any(answer and answer.word == "refused" for answer in answers) else None
        )

    def _stop_at_the_breaker(self, gate: Gate) -> Stop:
        error = BreakerOpen(f"{gate.post('breaker')} is open")
        error.__cause__ = self.context.last_error
        self.ending = Stop(Reason.GAVE_UP), Failure(error, ran=False)
        return self.ending[0]


def _name_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    named = function if hasattr(function, "__qualname__") else type(function)
    return f"{getattr(named, '__module__', None) or 'builtins'}.{named.__qualname__}"


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:  # many built-in functions have none
        return inspect.signature(lambda *args, **kwargs: None)


@overload
def retry(policy: F, /) -> F: ...
@overload
def retry(
    policy: PolicyLike | None = None, *, recover: Handler | None = None, on_error: Handler | None = None
) -> Callable[[F], F]: ...
def retry(policy: Any = None, *, recover: Handler | None = None, on_error: Handler | None = None) -> Any:
    """Decorate a function, method or coroutine function so that each call goes through a `Retrier`."""
    if callable(policy) or isinstance(policy, classmethod):
        return retry()(policy)
    retrier = Retrier(policy, recover=recover, on_error=on_error)

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{function.__qualname__} is a generator, whose errors come after it returns.")

        def call(*args: Any, **kwargs: Any) -> Any:
            return retrier.call(function, *args, **kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            return await retrier.acall(function, *args, **kwargs)

        return functools.wraps(function)(acall if inspect.iscoroutinefunction(function) else call)

    return decorate
