"""Celery's own retry options on a task, and the policy that would mean the same."""

from typing import Any

from celery import Task

_AUTORETRY = ("autoretry_for", "dont_autoretry_for", "retry_backoff", "retry_backoff_max", "retry_kwargs")


def options_of(cls: type[Task]) -> list[str]:
    """The names of those that the class sets."""
    found = [name for name in _AUTORETRY if getattr(cls, name, None)]
    if hasattr(cls, "retry_jitter"):
        found.append("retry_jitter")
    # RetryTask has a `max_retries` of its own.
    inherited = (*Task.__mro__, *(c for c in cls.__mro__ if "retries_by_policy" in vars(c)))
    if any("max_retries" in vars(c) for c in cls.__mro__ if c not in inherited):
        found.append("max_retries")
    return found


def equivalent(cls: type[Task]) -> dict[str, Any]:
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
    return tuple(listed) if isinstance(listed, list | tuple | set) else ((listed,) if listed else ())


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
