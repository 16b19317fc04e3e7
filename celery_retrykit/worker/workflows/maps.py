"""Hands the message of a `map` or a `starmap` to retrykit's own task for it, if the task that it calls is protected."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery_retrykit.execution.cover import is_protected
from celery_retrykit.execution.items import MAP_TASKS
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.task import maps
from celery_retrykit.task.protection import protected_tasks
from celery_retrykit.worker.host import Worker


def install(worker: Worker) -> None:
    """Before the protected tasks get their tracers, since ours are among them."""
    runtime, consumer = worker.runtime, worker.consumer
    if not _is_needed(runtime):
        return
    maps.register(runtime.app)
    update_strategies = consumer.update_strategies

    def update_and_divert() -> None:
        update_strategies()
        strategies = consumer.strategies
        for name, ours in MAP_TASKS.items():
            strategies[name] = partial(_divert, runtime, strategies[name], ours, strategies[ours])

    consumer.update_strategies = update_and_divert


def register_in_child() -> None:
    if _is_needed(runtime := get_runtime()):
        maps.register(runtime.app)


def _is_needed(runtime: Runtime) -> bool:
    settings = runtime.settings
    return bool(runtime.items and (settings.PROTECT or settings.TASKS or protected_tasks(runtime.app)))


def _divert(
    runtime: Runtime,
    celerys: Callable[..., Any],
    name: str,
    ours: Callable[..., Any],
    message: Any,
    *more: Any,
    **named: Any,
) -> Any:
    if not _calls_a_protected_task(runtime, message):
        return celerys(message, *more, **named)
    message.headers["task"] = name
    return ours(message, *more, **named)


def _calls_a_protected_task(runtime: Runtime, message: Any) -> bool:
    with suppress(Exception):  # Celery reports a message that it cannot read
        task = runtime.task_named(message.decode()[1]["task"]["task"])
        return task is not None and is_protected(task)
    return False
