"""Retrying in place, with no broker: `Retrier` and `@retry`."""

import asyncio
import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, ParamSpec, TypeVar, cast, overload

from celery.exceptions import SoftTimeLimitExceeded, TaskPredicate

from celery_retrykit.attempts import Attempts
from celery_retrykit.policy.backoff import Fixed
from celery_retrykit.policy.context import RetryContext, active_context
from celery_retrykit.policy.decision import Again, Failure
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.policy.outcomes import BadResult
from celery_retrykit.policy.references import load
from celery_retrykit.policy.registry import PolicyLike
from celery_retrykit.policy.retry_policy import WORKER_ONLY, RetryPolicy
from celery_retrykit.redaction import by_name, positional_names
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
            while True:
                try:
                    result = function(*args, **kwargs)
                except _FOR_THE_TASK:
                    raise
                except Exception as error:
                    failure: Failure | None = Failure(error)
                else:
                    failure = call.judge_plain(result)
                if failure is None:
                    return call.succeed(result)
                if (wait := call.wait_after(failure)) is None:
                    return cast(T, call.end(failure))
                time.sleep(wait)
        finally:
            call.close()

    async def acall(self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = _Call(self, function, args, kwargs)
        try:
            while True:
                try:
                    result = await function(*args, **kwargs)
                except _FOR_THE_TASK:
                    raise
                except Exception as error:
                    failure: Failure | None = Failure(error)
                else:
                    failure = call.attempts.judge(result)
                if failure is None:
                    return call.succeed(result)
                if (wait := call.wait_after(failure)) is None:
                    answer = call.end(failure)
                    return cast(T, await answer if inspect.isawaitable(answer) else answer)
                await asyncio.sleep(wait)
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
        if key in fields:
            raise PolicyError("needs a worker, so it cannot work inline. Remove it, or use @durable.", key)


class _Call:
    """One call of a Retrier, whose context is the current one until `close`."""

    def __init__(
        self, retrier: Retrier, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        settings = get_settings()
        policy = retrier._policy_under(settings)
        self.recover, on_error = load(retrier._recover), load(retrier._on_error)
        self.args, self.kwargs = args, kwargs
        self.skipped = 0.0
        self.context = RetryContext(
            policy, getattr(function, "__qualname__", type(function).__name__), time.time()
        )
        self.attempts = Attempts(
            self.context,
            settings,
            lambda: by_name(positional_names(inspect.signature(function)), args, kwargs),
            on_error and (lambda error: on_error(error, *args, **kwargs)),
        )
        self.token = active_context.set(self.context)
        self.attempts.start()

    def judge_plain(self, result: object) -> Failure | None:
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(f"{self.context.task_name} is async: use `await retrier.acall(...)`.")
        return self.attempts.judge(result)

    def succeed(self, result: T) -> T:
        self.attempts.succeed()
        return result

    def wait_after(self, failure: Failure) -> float | None:
        """The seconds to sleep before the next attempt, or None if there is none."""
        self.decision = self.attempts.decide(failure, time.time() + self.skipped)
        if not isinstance(again := self.decision, Again):
            return None
        self.attempts.retry(again, failure.error)
        if not again.spends_attempt:
            self.context.held += again.wait
        if not skipped_waits:
            return again.wait
        skipped_waits[-1].append(again.wait)
        self.skipped += again.wait
        return 0.0

    def end(self, failure: Failure) -> Any:
        assert not isinstance(self.decision, Again)
        if self.attempts.accepts(failure):
            return self.succeed(cast(BadResult, failure.error).result)
        error = self.attempts.give_up(self.decision, failure.error)
        if self.recover is None or self.decision.discard:
            raise error
        return self.recover(error, *self.args, **self.kwargs)

    def close(self) -> None:
        try:
            self.attempts.close()
        finally:
            active_context.reset(self.token)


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
