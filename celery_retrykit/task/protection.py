"""How a call of a protected task reaches the run that waits for it."""

import asyncio
import functools
import inspect
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any
from weakref import WeakSet

from celery import Celery, Task, signals
from celery.exceptions import Retry
from celery.utils.imports import symbol_by_name

from celery_retrykit.execution.celery_options import options_of
from celery_retrykit.execution.cover import cover_of, is_protected
from celery_retrykit.execution.run import active_run
from celery_retrykit.policy.context import active_context
from celery_retrykit.policy.retry_policy import RetryContext, RetryPolicy

_ONCE = RetryPolicy(max_attempts=1)
_intercepted: WeakSet[type[Task]] = WeakSet()


class MaxRetries:
    """`self.max_retries`, by the policy. With no limit it is infinity, so that comparing it with a count works."""

    def __init__(self, own: object) -> None:
        self.own = own

    def __get__(self, task: Task | None, owner: type | None = None) -> Any:
        if task is None or not (cover := cover_of(task)).has_policy:
            return self.own
        context = active_context.get()  # it has any override
        if context and context.task_name == task.name and context.task_id:
            return context.forgiven + (context.policy.max_attempts or math.inf) - 1
        return (cover.policy.max_attempts or math.inf) - 1


def protected_tasks(app: Celery) -> list[Task]:
    return [task for _, task in sorted(app.tasks.items()) if is_protected(task)]


def install(app: Celery) -> None:
    """Add retrykit's steps to the app's workers. They are imported only when one starts."""
    app.steps["worker"].add("celery_retrykit.bootsteps:Preflight")
    app.steps["consumer"].add("celery_retrykit.bootsteps:Services")
    signals.worker_process_init.connect(_prepare_child)


def _prepare_child(**_: Any) -> None:
    """A child that is spawned, and not forked, inherits nothing from the bootsteps."""
    symbol_by_name("celery_retrykit.worker.protected_tasks:attach_in_child")()


def adopt(task: Task) -> bool:
    """Make a protected task ready to run. True if a tracer that was built before would now bypass retrykit."""
    cls, cover = task.__class__, cover_of(task)
    if cover.has_policy and (cover.is_plain or options_of(cls)):
        _set_options_aside(task)
    elif not cover.is_plain:
        _await_inside_autoretry(task)
    is_new = cls not in _intercepted
    intercept_calls(cls)
    return is_new


def _set_options_aside(task: Task) -> None:
    """Turn Celery's retry options off while settings give the task a policy. `autoretry_for` is a wrapper on `run`."""
    if not isinstance(inspect.getattr_static(task.__class__, "max_retries"), MaxRetries):
        task.__class__.max_retries = MaxRetries(task.max_retries)
    if (bare := getattr(task, "_orig_run", None)) is None or hasattr(wrapped := task.run, "follows_policy"):
        return

    @functools.wraps(wrapped)
    def run(*args: Any, **kwargs: Any) -> Any:
        return (bare if cover_of(task).has_policy else wrapped)(*args, **kwargs)

    run.follows_policy = True  # type: ignore[attr-defined]
    task.run = run


def _await_inside_autoretry(task: Task) -> None:
    """Celery's `autoretry_for` wrapper must see the errors of an async body, and it calls `_orig_run`."""
    if not inspect.iscoroutinefunction(body := getattr(task, "_orig_run", None)):
        return

    @functools.wraps(body)
    def call(*args: Any, **kwargs: Any) -> Any:
        run, coroutine = active_run.get(), body(*args, **kwargs)
        is_attempt = run and run.job.task.name == task.name and asyncio._get_running_loop() is None
        return run.executor.awaited(coroutine) if run and is_attempt else coroutine

    call.async_body = body  # type: ignore[attr-defined]
    task._orig_run = call


def intercept_calls(cls: type[Task]) -> None:
    """Make the outermost `__call__` of the class the attempt of the run that is waiting for it.

    A mixin's `__call__` thus runs inside the attempt. Around it, the mixin's transaction would roll the row back.
    """
    # A class is wrapped only once. A wrapper that Sentry adds later then stays outside, and sees only the outcome.
    if cls in _intercepted:
        return
    _intercepted.add(cls)
    own = vars(cls).get("__call__")
    if getattr(cls.__call__, "is_an_attempt", None) is cls.__call__:
        return

    def attempt(self: Task, /, *args: Any, **kwargs: Any) -> Any:
        call = own.__get__(self) if own else super(cls, self).__call__
        run, body = active_run.get(), functools.partial(call, *args, **kwargs)
        if run is None or run.executor.has_begun or run.job.task.name != self.name:
            return call_directly(self, body)
        try:
            return run.tell_celery(run.attempt(body))
        except Retry as signal:
            # Celery formats and copies every frame of a traceback, and these frames are of no use to a reader.
            signal.__traceback__ = None
            raise

    # The attribute points to the function itself, since a decorator around it would copy a plain flag.
    attempt.is_an_attempt = cls.__call__ = attempt  # type: ignore[attr-defined]


def call_directly(task: Task, body: Callable[[], Any]) -> Any:
    """One attempt with no policy, in which `current_context()` still works."""
    if active_context.get() is not None:
        return body()
    context = RetryContext(_ONCE, task.name, time.time())
    token = active_context.set(context)
    try:
        result = body()
    finally:
        active_context.reset(token)
    return _await_in(context, result) if inspect.iscoroutine(result) else result


async def _await_in(context: RetryContext, body: Coroutine[Any, Any, Any]) -> Any:
    token = active_context.set(context)
    try:
        return await body
    finally:
        active_context.reset(token)
