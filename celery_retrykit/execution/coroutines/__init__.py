"""Running the body of an `async def` task, which Celery would call and never await."""

import asyncio
import contextvars
import inspect
import sys
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from celery import Task, _state

from celery_retrykit.execution.coroutines import greenlets
from celery_retrykit.execution.coroutines.soft_limit import within_the_soft_limit
from celery_retrykit.execution.cover import Cover

T = TypeVar("T")
Body = Coroutine[Any, Any, Any]

HOW_TO_RUN = (
    "Give it base=RetryTask or a policy in TASKS, or make it a plain function that calls asyncio.run()."
)


def is_async(task: Task) -> bool:
    """`autoretry_for` puts a plain function around the body."""
    bodies = (task.run, getattr(task, "_orig_run", None))
    return any(inspect.iscoroutinefunction(getattr(body, "async_body", body)) for body in bodies)


def is_never_awaited(cover: Cover) -> bool:
    """A `__call__` of the project's own may well run the body."""
    task = cover.task
    calls = (
        vars(cls).get("__call__")
        for cls in task.__class__.__mro__
        if not cls.__module__.startswith("celery.")
    )
    has_own_call = any(call and not hasattr(call, "is_an_attempt") for call in calls)
    return cover.is_as_stock and is_async(task) and not has_own_call


def run_on_a_worker(body: Body) -> Any:
    """In a new event loop on this thread, where the job's time limits reach it."""
    greenlets.keep_loops_apart()
    with asyncio.Runner() as runner:
        return runner.run(_with_own_connections(within_the_soft_limit(body)))


def run_in_the_caller(task: Task, body: Body) -> Any:
    """With Django, the body's queries run on the caller's own connection, and so inside a test's transaction."""
    request, app = task.request, _state.get_current_app()

    async def as_the_task() -> Any:
        with _running(app, task, request):
            return await body

    if _has_django():
        from asgiref.sync import async_to_sync

        return off_the_loop(async_to_sync(as_the_task, force_new_loop=True))
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)  # which leaves the caller's loop as it is

    def run() -> Any:
        with runner:
            return runner.run(as_the_task())

    return off_the_loop(run)


def off_the_loop(function: Callable[[], T]) -> T:
    """Call it on another thread if this one is running an event loop, beside which no second can run."""
    if asyncio._get_running_loop() is None:
        return function()
    app = _state.get_current_app()

    def call() -> T:
        app.set_current()
        try:
            return function()
        finally:
            _close_connections()

    with ThreadPoolExecutor(1, "retrykit-async") as thread:
        return thread.submit(contextvars.copy_context().run, call).result()


@contextmanager
def _running(app: Any, task: Task, request: Any) -> Iterator[None]:
    """Celery keeps the current app, task and request for each thread."""
    app.set_current()
    _state.push_current_task(task)
    task.request_stack.push(request)
    try:
        yield
    finally:
        task.request_stack.pop()
        _state.pop_current_task()


async def _with_own_connections(body: Body) -> Any:
    """Django's async queries run on another thread, whose connections Celery does not close after a job."""
    if not _has_django():
        return await body
    from asgiref.sync import ThreadSensitiveContext, sync_to_async

    async with ThreadSensitiveContext():
        try:
            return await body
        finally:
            await sync_to_async(_close_connections)()


def _has_django() -> bool:
    return "django.db" in sys.modules and sys.modules["django.conf"].settings.configured


def _close_connections() -> None:
    if _has_django():
        sys.modules["django.db"].connections.close_all()
