"""A RetryTask's options: its policy, its handlers, and the Celery options that would defeat them."""

from collections.abc import Callable, Mapping
from typing import Any

from celery import Task

from celery_retrykit.policy.errors import PolicyError, blame, brief
from celery_retrykit.policy.references import load_function
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.settings import Settings

HANDLERS = ("on_error", "recover")

_AUTORETRY = ("autoretry_for", "dont_autoretry_for", "retry_backoff", "retry_backoff_max", "retry_kwargs")


def policy_of(task: Task, settings: Settings) -> RetryPolicy:
    return settings.registry.for_task(task.name, getattr(task, "policy", None))


def handler_of(task: Task, name: str) -> Callable[..., Any] | None:
    if (handler := getattr(task, name, None)) is None:
        return None
    with blame(f"Task {task.name!r}", name):
        return load_function(handler)


def refuse_conflicts(cls: type[Task]) -> None:
    owner = f"Task {cls.name or cls.__qualname__!r}"
    found = [name for name in _AUTORETRY if getattr(cls, name, None)]
    found += ["retry_jitter"] * hasattr(cls, "retry_jitter")
    found += ["max_retries"] * any("max_retries" in vars(c) for c in cls.__mro__ if c not in Task.__mro__)
    if found:
        problem = f"a RetryTask takes this from its policy. Write policy={_equivalent(cls)!r} instead."
        raise PolicyError(problem, ", ".join(found), owner)
    if not cls.acks_late:
        raise PolicyError("must be true, or a crash would lose the job. Remove it.", "acks_late", owner)
    if cls.retry_on_worker_lost:
        raise PolicyError("crashes are retried already. Use max_crashes.", "retry_on_worker_lost", owner)
    mistaken = getattr(cls, "retry_policy", None)
    if isinstance(mistaken, str | RetryPolicy) or (
        isinstance(mistaken, Mapping) and mistaken.keys() & RetryPolicy.model_fields.keys()
    ):
        problem = f"{brief(mistaken)} would go to kombu's publishing. Name the option 'policy'."
        raise PolicyError(problem, "retry_policy", owner)


def _equivalent(cls: type[Task]) -> dict[str, Any]:
    """The policy that means what Celery's own retry options on `cls` do."""
    retry_kwargs = getattr(cls, "retry_kwargs", None) or {}
    retries = retry_kwargs.get("max_retries", cls.max_retries)
    policy: dict[str, Any] = {"max_attempts": retries + 1 if isinstance(retries, int) else None}
    for theirs, ours in (("autoretry_for", "retry_on"), ("dont_autoretry_for", "never_retry_on")):
        if classes := getattr(cls, theirs, None):
            listed = classes if isinstance(classes, list | tuple | set) else [classes]
            policy[ours] = [f"{c.__module__}.{c.__qualname__}".removeprefix("builtins.") for c in listed]
    if factor := getattr(cls, "retry_backoff", None):
        policy["backoff"] = {
            "type": "exponential",
            "initial": max(1, int(factor)),
            "max": getattr(cls, "retry_backoff_max", 600),
            "jitter": "full" if getattr(cls, "retry_jitter", True) else 0,
        }
    else:
        policy["backoff"] = retry_kwargs.get("countdown", cls.default_retry_delay)
    return policy
