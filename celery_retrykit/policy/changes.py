"""What of a policy can be changed while it is in use: its numbers, durations and limits."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from typing import Any

from celery_retrykit.policy.backoff import Backoff, Computed, kind_of
from celery_retrykit.policy.durations import in_words
from celery_retrykit.policy.errors import PolicyError, brief, suggest
from celery_retrykit.policy.guards import as_rate_fields
from celery_retrykit.policy.model import keywords
from celery_retrykit.policy.retry_policy import RetryPolicy

_OWN = ("max_attempts", "max_elapsed", "max_retry_after", "max_crashes", "max_hold")
_NESTED = {
    "breaker": ("failure_rate", "window", "min_calls", "open_for", "probes"),
    "budget": ("ratio", "min_per_second"),
    "concurrency": ("limit",),
    "rate": ("limit", "burst"),
    "idempotency": ("ttl",),
    "auto_requeue": ("within", "times", "rate"),
}
#: Limits that an override can add to a policy that has none.
_ADDABLE = ("concurrency", "rate")
_DURATIONS = {"max_elapsed", "max_retry_after", "max_hold", "open_for", "ttl", "within"}
_DURATIONS |= {"delay", "delays", "initial", "step", "min", "max"}
_NOT_LIVE = "cannot be changed without a deploy: only numbers, durations and limits can."
_LONGEST = 100


def values_of(policy: RetryPolicy) -> dict[str, Any]:
    """Each field that can change, under a name such as `breaker.open_for`."""
    found = {name: getattr(policy, name) for name in _OWN}
    if not isinstance(policy.backoff, Computed):
        found |= {f"backoff.{name}": value for name, value in policy.backoff}
    for group, names in _NESTED.items():
        if (spec := getattr(policy, group)) or group in _ADDABLE:
            found |= {f"{group}.{name}": getattr(spec, name, None) for name in names}
    return found


def in_text(path: str, value: Any) -> str:
    if isinstance(value, tuple | list):
        return ", ".join(in_text(path, each) for each in value)
    if isinstance(value, float):
        return in_words(value) if path.rpartition(".")[2] in _DURATIONS else f"{value:g}"
    return "none" if value is None else str(value)


def differences(old: RetryPolicy, new: RetryPolicy) -> list[str]:
    """Such as 'max_attempts: 16 -> 40'."""
    before, after = values_of(old), values_of(new)
    paths = [path for path in before | after if before.get(path) != after.get(path)]
    return [
        f"{path}: {in_text(path, before.get(path))} -> {in_text(path, after.get(path))}" for path in paths
    ]


def from_text(pairs: Mapping[str, str]) -> dict[str, Any]:
    """The changes that a person has typed, by dotted names."""
    changes: dict[str, Any] = {}
    for path, text in pairs.items():
        group, _, name = path.strip().lower().partition(".")
        value: Any = None if text.strip().lower() in ("none", "null", "unlimited") else text.strip()
        if value and (name == "delays" or (path.strip() == "backoff" and "," in value)):
            value = [each.strip() for each in value.split(",")]
        if not name:
            changes[group] = as_rate_fields(value) if group == "rate" else value
        elif isinstance(inner := changes.setdefault(group, {}), dict):
            inner[name] = value
    return changes


def as_text(changes: Mapping[str, Any]) -> dict[str, str]:
    """The reverse of `from_text`."""

    def pairs() -> Iterator[tuple[str, Any]]:
        for key, value in changes.items():
            yield from (
                ((f"{key}.{k}", v) for k, v in value.items()) if isinstance(value, dict) else [(key, value)]
            )

    return {
        path: ", ".join(map(str, v)) if isinstance(v, list) else "none" if v is None else str(v)
        for path, v in pairs()
    }


def checked(changes: object, policy: RetryPolicy) -> dict[str, Any]:
    """Return the changes as JSON data. Raises if a field may not be changed. The policy checks the values."""
    if not (given := keywords(changes)):
        raise PolicyError("name at least one field to change.")
    found: dict[str, Any] = {}
    for key, value in given.items():
        if key not in RetryPolicy.model_fields:
            raise PolicyError(f"unknown key. {RetryPolicy.advise(key, value)}", key)
        if key == "backoff":
            found[key] = _backoff(value, policy)
        elif key in _NESTED and (getattr(policy, key) or key in _ADDABLE):
            found[key] = _numbers(key, as_rate_fields(value) if key == "rate" else value)
        elif key in _NESTED:
            raise PolicyError("the policy has none, and to add one takes a deploy.", key)
        elif key in _OWN:
            found[key] = _plain(key, value)
        else:
            raise PolicyError(_NOT_LIVE, key)
    return found


def _numbers(group: str, value: object) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise PolicyError(f"give the numbers to change, as in {{{_NESTED[group][0]!r}: ...}}.", group)
    for name in value:
        if name not in _NESTED[group]:
            problem = (
                _NOT_LIVE if name in ("name", "key") else f"unknown key. {suggest(name, _NESTED[group])}"
            )
            raise PolicyError(problem, f"{group}.{name}")
    return {name: _plain(f"{group}.{name}", item) for name, item in value.items()}


def _backoff(value: Any, policy: RetryPolicy) -> Any:
    if isinstance(value, Backoff):
        value = {"type": value.kind, **value.written()}
    is_function = isinstance(value, Mapping) and ("path" in value or kind_of(value) == Computed.kind)
    if is_function or isinstance(policy.backoff, Computed):
        raise PolicyError(f"a function {_NOT_LIVE}", "backoff")
    if isinstance(value, Mapping):
        return {str(name): _plain(f"backoff.{name}", item) for name, item in value.items()}
    return _plain("backoff", value)


def _plain(path: str, value: Any, is_item: bool = False) -> Any:
    if isinstance(value, list | tuple) and len(value) <= _LONGEST and not is_item:
        return [_plain(path, each, is_item=True) for each in value]
    if isinstance(value, timedelta | Decimal):
        return value.total_seconds() if isinstance(value, timedelta) else float(value)
    if value is None or (isinstance(value, str | int | float) and len(str(value)) <= _LONGEST):
        return value
    raise PolicyError(f"{brief(value)} is not a number, a duration or a limit.", path)
