"""Which sends go through the outbox."""

from collections.abc import Iterator, Mapping
from typing import Any

from celery import current_app

from celery_retrykit.execution.cover import cover_of
from celery_retrykit.jobs.signatures import own_policy
from celery_retrykit.policy.guards import OrderedSpec
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.sending.message import Fallback
from celery_retrykit.settings import matches


def known_tasks(runtime: Runtime) -> Mapping[str, Any]:
    """An app that may not finalize itself can still send."""
    tasks: Mapping[str, Any] = runtime.app.tasks if runtime.app.autofinalize else runtime.app._tasks
    return tasks


def policy_for(runtime: Runtime, name: str) -> RetryPolicy | None:
    """The fields that a sender acts on. None for a task that has no policy, as far as this process knows."""
    settings, task = runtime.settings, known_tasks(runtime).get(runtime.settings.ALIASES.get(name, name))
    if task is None:
        return settings.registry.for_sender(name, None) if name in settings.TASKS else None
    has_policy = cover_of(task, settings).has_policy
    return settings.registry.for_sender(task.name, own_policy(task)) if has_policy else None


def order_of(runtime: Runtime, name: str) -> OrderedSpec | None:
    """None too where the sender lacks the Django app. Its jobs take their turns as they arrive."""
    return policy.ordered if runtime.database and (policy := policy_for(runtime, name)) else None


def is_outboxed(runtime: Runtime, name: str) -> bool:
    """A task's own `outbox` wins over the setting. An ordered job always is, since it commits with its turn."""
    if order_of(runtime, name):
        return True
    own = getattr(known_tasks(runtime).get(name), "outbox", None)
    return own if isinstance(own, bool) else matches(name, runtime.settings.OUTBOX)


def fallback_for(runtime: Runtime, name: str) -> Fallback:
    return Fallback.OUTBOX if is_outboxed(runtime, name) else Fallback.PARKING


def is_in_use(runtime: Runtime) -> bool:
    """By the setting, or by a task's option."""
    tasks = list(known_tasks(runtime).values())
    return bool(runtime.settings.OUTBOX) or any(getattr(task, "outbox", None) is True for task in tasks)


def has_an_outboxed_member(runtime: Runtime, canvas: Any) -> bool:
    """Then all of its first messages are, since a part of a canvas would wait for ever for the rest."""
    may_have_one = is_in_use(runtime) or any(order_of(runtime, name) for name in list(known_tasks(runtime)))
    return may_have_one and any(is_outboxed(runtime, name) for name in _names(canvas))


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
