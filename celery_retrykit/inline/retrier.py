"""`Retrier` and `@retry`."""

import asyncio
import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Mapping
from types import CoroutineType
from typing import Any, ParamSpec, TypeVar, cast, overload

from celery.exceptions import SoftTimeLimitExceeded, TaskPredicate

from celery_retrykit.inline.call import Call, Handler, Plan
from celery_retrykit.policy.backoff import Fixed
from celery_retrykit.policy.decision import Failure
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.policy.registry import PolicyLike
from celery_retrykit.policy.retry_policy import WORKER_ONLY, RetryPolicy
from celery_retrykit.settings import get_settings

P = ParamSpec("P")
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_DEFAULTS = {"max_attempts": 3, "backoff": Fixed(0.5)}

# Inside a task, these are addressed to the worker and say nothing about the call.
_FOR_THE_TASK = (TaskPredicate, SoftTimeLimitExceeded)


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
        self._recover, self._on_error = recover, on_error
        self._plan: Plan | None = None
        if isinstance(policy, RetryPolicy | Mapping):
            _refuse_worker_fields(policy.written() if isinstance(policy, RetryPolicy) else policy)

    def call(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return self._call(function, args, kwargs)

    async def acall(self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        call = Call(self._current_plan(), function, args, kwargs)
        try:
            while call.may_run():
                if call.turn_in:
                    await asyncio.sleep(call.turn_in)
                    continue
                try:
                    result = await function(*args, **kwargs)
                except _FOR_THE_TASK:
                    raise
                except Exception as error:
                    wait: float | None = call.failed(Failure(error))
                else:
                    wait = call.returned(result)
                if wait is None:
                    return result
                await asyncio.sleep(wait)
            answer = call.end()
            return cast(T, await answer if inspect.isawaitable(answer) else answer)
        finally:
            call.close()

    def _call(self, function: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        call = Call(self._current_plan(), function, args, kwargs)
        try:
            while call.may_run():
                if call.turn_in:
                    time.sleep(call.turn_in)
                    continue
                try:
                    result = function(*args, **kwargs)
                except _FOR_THE_TASK:
                    raise
                except Exception as error:
                    wait: float | None = call.failed(Failure(error))
                else:
                    if isinstance(result, CoroutineType):
                        result.close()
                        raise TypeError(f"{call.context.task_name} is async: use `await retrier.acall(...)`.")
                    wait = call.returned(result)
                if wait is None:
                    return result
                time.sleep(wait)
            return cast(T, call.end())
        finally:
            call.close()

    def _current_plan(self) -> Plan:
        settings = get_settings()
        if self._plan is None or self._plan.settings is not settings:
            fields = settings.registry.resolve_inline(self._policy).written()
            _refuse_worker_fields(fields)
            self._plan = Plan(settings, RetryPolicy(**{**_DEFAULTS, **fields}), self._recover, self._on_error)
        return self._plan


def _refuse_worker_fields(fields: Mapping[str, object]) -> None:
    for key in WORKER_ONLY:
        if fields.get(key) not in (None, False):
            raise PolicyError("needs a worker, so it cannot work inline. Remove it, or use @durable.", key)


@overload
def retry(policy: F, /) -> F: ...
@overload
def retry(
    policy: PolicyLike | None = None, *, recover: Handler | None = None, on_error: Handler | None = None
) -> Callable[[F], F]: ...
def retry(policy: Any = None, *, recover: Handler | None = None, on_error: Handler | None = None) -> Any:
    """Decorate a function, method or coroutine function so that each call goes through a `Retrier`."""
    if isinstance(policy, type):
        raise PolicyError(
            f"{policy.__name__} is not a policy. Write @retry({{'retry_on': [{policy.__name__}]}})."
        )
    if callable(policy) or isinstance(policy, classmethod):
        return retry()(policy)
    retrier = Retrier(policy, recover=recover, on_error=on_error)

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(f"{function.__qualname__} is a generator, whose errors come after it returns.")

        def call(*args: Any, **kwargs: Any) -> Any:
            return retrier._call(function, args, kwargs)

        async def acall(*args: Any, **kwargs: Any) -> Any:
            return await retrier.acall(function, *args, **kwargs)

        return functools.wraps(function)(acall if inspect.iscoroutinefunction(function) else call)

    return decorate
