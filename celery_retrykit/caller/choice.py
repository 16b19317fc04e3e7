"""Which sends go through the outbox."""

from collections.abc import Iterator, Mapping
from typing import Any

from celery import current_app

from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.settings import matches


def known_tasks(runtime: Runtime) -> Mapping[str, Any]:
    """An app that may not finalize itself can still send."""
    tasks: Mapping[str, Any] = runtime.app.tasks if runtime.app.autofinalize else runtime.app._tasks
    return tasks


def is_outboxed(runtime: Runtime, name: str) -> bool:
    """A task's own `outbox` wins over the setting."""
    own = getattr(known_tasks(runtime).get(name), "outbox", None)
    return own if isinstance(own, bool) else matches(name, runtime.settings.OUTBOX)


def is_in_use(runtime: Runtime) -> bool:
    tasks = list(known_tasks(runtime).values())
    return bool(runtime.settings.OUTBOX) or any(getattr(task, "outbox", None) is True for task in tasks)


def has_an_outboxed_member(runtime: Runtime, canvas: Any) -> bool:
    """Then all of its first messages are, since a part of a canvas would wait for ever for the rest."""
    return is_in_use(runtime) and any(is_outboxed(runtime, name) for name in _names(canvas))


def is_for_another_broker(runtime: Runtime, options: Mapping[str, Any]) -> bool:
    """The outbox names no broker, so a dispatcher would send the job to its own."""
    producer, ours = options.get("producer") or options.get("publisher"), runtime.broker.connection
    theirs = options.get("connection") or (producer and producer.connection)
    if theirs and not _is_one_broker(theirs, ours):
        return True
    is_second_app = not runtime.app.set_as_current and current_app.main != "default"
    return is_second_app and not _is_one_broker(ours, get_runtime().broker.connection)


def _is_one_broker(first: Any, second: Any) -> bool:
    return bool((first.alt and first.alt == second.alt) or first.as_uri() == second.as_uri())


def _names(part: Any) -> Iterator[str]:
    if not isinstance(part, Mapping):
        for member in part or ():
            yield from _names(member)
    elif part.get("subtask_type") in ("chain", "group", "chord"):
        yield from _names([part["kwargs"].get(key) for key in ("tasks", "header", "body")])
    else:
        yield part["task"]
