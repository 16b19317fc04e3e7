"""What a task's definition says: what it takes, which of that is secret, and whether it has a policy."""

import inspect
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from celery import Task

from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.redaction import positional_names
from celery_retrykit.runtime import Runtime

#: The signature of a task that this process knows only by its name.
ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


def signature_of(task: Task) -> inspect.Signature:
    """The signature of the arguments that travel in a message. For a durable method, that leaves out `self`."""
    signature: inspect.Signature = (
        task.durable_signature() if hasattr(task, "durable_signature") else inspect.signature(task.run)
    )
    return signature


def misfit(task: Task, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Why the arguments do not fit the task."""
    signature = signature_of(task)
    # A durable function fills in the parameters that were added since the job was sent.
    bind = signature.bind_partial if hasattr(task, "durable_signature") else signature.bind
    try:
        bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return None


@lru_cache(maxsize=1024)
def parameters_of(task: Task) -> list[str]:
    return positional_names(signature_of(task))


def is_retry_task(task: Task | type[Task] | None) -> bool:
    """With RetryTask as an app's `task_cls`, Celery's own tasks derive from it too, and must stay as they are."""
    return getattr(task, "retries_by_policy", False) and not is_celerys_own(task)


def is_celerys_own(task: Any) -> bool:
    """Whether the task is built into Celery. The name does not tell, since a project may name its own `celery.ping`."""
    return (task.name or "").startswith("celery.") and task.__module__.startswith("celery.")


def own_policy(task: Task | type[Task] | None) -> Any:
    """The policy that a RetryTask declares. On any other class, an attribute named `policy` may mean anything."""
    return getattr(task, "policy", None) if is_retry_task(task) else None


def policy_named(runtime: Runtime, task_name: str) -> RetryPolicy | None:
    """The policy that settings or its definition give the task of this name. None if it cannot be loaded here."""
    task_name = runtime.settings.ALIASES.get(task_name, task_name)
    try:
        return runtime.settings.registry.for_task(task_name, own_policy(runtime.app.tasks.get(task_name)))
    except PolicyError:
        return None


def own_secret_names(runtime: Runtime, task_name: str) -> tuple[str, ...]:
    """The names that settings and the task's policy add to those that look secret."""
    policy = policy_named(runtime, task_name)
    return runtime.settings.REDACT + (policy.redact if policy else ())
