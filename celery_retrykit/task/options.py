"""A RetryTask's options: its policy, its handlers, and the Celery options that would defeat them."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from celery import Task

from celery_retrykit.execution.job import handler_of
from celery_retrykit.jobs.signatures import signature_of
from celery_retrykit.policy.errors import PolicyError, brief
from celery_retrykit.policy.references import can_take
from celery_retrykit.policy.retry_policy import RetryPolicy

HANDLERS = ("on_error", "recover")

_AUTORETRY = ("autoretry_for", "dont_autoretry_for", "retry_backoff", "retry_backoff_max", "retry_kwargs")


def refuse_conflicts(cls: type[Task]) -> None:
    owner = f"Task {cls.name or cls.__qualname__!r}"
    found = [name for name in _AUTORETRY if getattr(cls, name, None)]
    found += ["retry_jitter"] * hasattr(cls, "retry_jitter")
    inherited = (
        *Task.__mro__,
        *(c for c in cls.__mro__ if "retries_by_policy" in vars(c)),
    )  # RetryTask has its own
    found += ["max_retries"] * any("max_retries" in vars(c) for c in cls.__mro__ if c not in inherited)
    if found:
        problem = f"a RetryTask takes this from its policy. Write policy={_equivalent(cls)!r} instead."
        raise PolicyError(problem, ", ".join(found), owner)
    if not cls.acks_late:
        raise PolicyError("must be true, or a crash would lose the job. Remove it.", "acks_late", owner)
    if cls.retry_on_worker_lost:
        raise PolicyError("crashes are retried already. Use max_crashes.", "retry_on_worker_lost", owner)
    _refuse_stray_options(cls, owner)
    if isinstance(mistaken := getattr(cls, "retry_policy", None), str) or is_a_policy(mistaken):
        problem = f"{brief(mistaken)} would go to kombu's publishing. Name the option 'policy'."
        raise PolicyError(problem, "retry_policy", owner)


def is_a_policy(value: object) -> bool:
    has_fields = isinstance(value, Mapping) and bool(value.keys() & {"extends", *RetryPolicy.model_fields})
    return has_fields or isinstance(value, RetryPolicy)


def _refuse_stray_options(cls: type[Task], owner: str) -> None:
    """Celery takes any option, so a policy's field in the wrong place would be ignored."""
    # A class may have attributes of its own by the more general names.
    fields = (
        RetryPolicy.model_fields
        if "__wrapped__" in vars(cls)
        else ("max_attempts", "retry_on", "never_retry_on")
    )
    for name, value in vars(cls).items():
        if name in fields and not hasattr(value, "__get__"):
            raise PolicyError(
                f"this is a field of the policy. Write policy={{{name!r}: {brief(value)}}}.", name, owner
            )
        if (
            "__wrapped__" in vars(cls)
            and name != "policy"
            and get_close_matches(name, ["policy"], cutoff=0.85)
        ):
            raise PolicyError("unknown option. Did you mean 'policy'?", name, owner)


def check_handler(task: Task, name: str) -> None:
    """Refuse a handler that can take the task's arguments neither by position nor by name."""
    if (handler := handler_of(task, name)) is None:
        return
    parameters = signature_of(task).parameters.values()
    required = [
        p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    by_name = {p.name: None for p in required}
    by_position = [None for p in required if p.kind != p.KEYWORD_ONLY]
    keyword_only = {p.name: None for p in required if p.kind == p.KEYWORD_ONLY}
    if not (can_take(handler, None, *by_position, **keyword_only) or can_take(handler, None, **by_name)):
        problem = f"it is called with the error and the task's arguments: ({', '.join(['exc', *by_name])})."
        raise PolicyError(problem, name, f"Task {task.name!r}")


def _equivalent(cls: type[Task]) -> dict[str, Any]:
    """The policy that means what Celery's own retry options on `cls` do."""
    retry_kwargs = getattr(cls, "retry_kwargs", None) or {}
    retries = retry_kwargs.get("max_retries", cls.max_retries)
    policy: dict[str, Any] = {"max_attempts": retries + 1 if isinstance(retries, int) else None}
    retried, never = (_classes(getattr(cls, name, None)) for name in ("autoretry_for", "dont_autoretry_for"))
    # With no autoretry_for, only `self.retry()` retries. In Celery, dont_autoretry_for wins over any subclass.
    policy["retry_on"] = [_path(c) for c in retried if not issubclass(c, never)]
    if never:
        policy["never_retry_on"] = list(map(_path, never))
    if factor := getattr(cls, "retry_backoff", None):
        policy["backoff"] = {
            "type": "exponential",
            "initial": min(max(1, int(factor)), longest := getattr(cls, "retry_backoff_max", 600)),
            "max": longest,
            "jitter": "full" if getattr(cls, "retry_jitter", True) else 0,
        }
    else:
        policy["backoff"] = retry_kwargs.get("countdown", cls.default_retry_delay)
    return policy | {"retry_after": False, "extends": None}


def _classes(listed: Any) -> tuple[type, ...]:
    return tuple(listed) if isinstance(listed, list | tuple | set) else (listed,) * bool(listed)


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
