"""Reaching tasks that are not RetryTasks, in an app whose only sign of retrykit is its settings.

The `celery` command imports this package, as one of its plugins. Nothing here acts unless settings ask for it.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from celery import Celery, Task, signals
from celery._state import connect_on_app_finalize

from celery_retrykit.caller import sends
from celery_retrykit.caller.wrapping import wrap
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.settings import get_settings
from celery_retrykit.task import eager, manual_retry
from celery_retrykit.task.protection import call_directly, install


def listen() -> None:
    signals.worker_init.connect(_worker_starts)
    connect_on_app_finalize(follow_settings)


def follow_settings(app: Celery) -> None:
    with suppress(PolicyError):  # a worker, the checks and the doctor report it
        if get_settings(app).TASKS:
            _let_policies_in()
        if get_settings(app).TASKS or get_settings(app).OUTBOX:
            sends.intercept()


def _worker_starts(sender: Any, **_: Any) -> None:
    with suppress(PolicyError):
        settings = get_settings(sender.app)
        if not (settings.PROTECT or settings.TASKS or settings.ALIASES):
            return
    install(sender.app)
    follow_settings(sender.app)


@cache
def _let_policies_in() -> None:
    """Wrap the methods of Celery's own Task class. A task that overrides them keeps its overrides."""
    _wrap("retry", manual_retry.retry)
    let_eager_calls_in()
    _wrap(
        "__call__", lambda task, call, /, *args, **kwargs: call_directly(task, partial(call, *args, **kwargs))
    )


@cache
def let_eager_calls_in() -> None:
    _wrap("apply", eager.apply, _runs_eagerly_as_a_job)


def _is_plain_with_a_policy(task: Task) -> bool:
    return (cover := cover_of(task)).is_plain and cover.has_policy


def _runs_eagerly_as_a_job(task: Task) -> bool:
    cover = cover_of(task)
    return cover.is_plain and (cover.has_policy or (eager.UnderTheFixture.is_on and cover.is_protected))


def _wrap(
    name: str, ours: Callable[..., Any], applies_to: Callable[[Task], bool] = _is_plain_with_a_policy
) -> None:
    def around(task: Task, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            is_ours = applies_to(task)
        except PolicyError:
            is_ours = False
        return ours(task, own, *args, **kwargs) if is_ours else own(*args, **kwargs)

    wrap(Task, name, around)
