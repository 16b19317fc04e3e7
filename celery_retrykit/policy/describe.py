"""A policy in words."""

from celery_retrykit.policy.backoff import Computed
from celery_retrykit.policy.durations import in_words
from celery_retrykit.policy.guards import GUARDS
from celery_retrykit.policy.retry_policy import RetryPolicy

_MOST_WAITS = 10_000


def describe(policy: RetryPolicy) -> str:
    """Such as '16 attempts over about 4.1 h, then a row'."""
    parts = [_attempts(policy)]
    if policy.retry_on != (Exception,):
        parts.append(f"on {_names(policy.retry_on) or 'no error'}")
    if policy.never_retry_on:
        parts.append(f"never on {_names(policy.never_retry_on)}")
    if policy.retry_on_status is not None:
        parts.append(f"HTTP {'/'.join(map(str, policy.retry_on_status))} only")
    if policy.rules:
        parts.append(f"{len(policy.rules)} rule{'s' * (len(policy.rules) > 1)}")
    if guards := [kind for kind in GUARDS if getattr(policy, kind)]:
        parts.append(f"guarded by {'/'.join(guards)}")
    parts.append("then a row" if policy.on_give_up == "store" else "then discarded")
    return ", ".join(parts)


def _attempts(policy: RetryPolicy) -> str:
    if policy.max_attempts == 1:
        return "1 attempt"
    limit = f"{policy.max_attempts or 'unlimited'} attempts"
    if not isinstance(policy.backoff, Computed) and len(waits := policy.schedule(_MOST_WAITS)) < _MOST_WAITS:
        return f"{len(waits) + 1} attempt{'s' * bool(waits)} over about {in_words(sum(waits))}"
    return limit if policy.max_elapsed is None else f"{limit} within {in_words(policy.max_elapsed)}"


def _names(classes: tuple[type, ...]) -> str:
    return "/".join(cls.__name__ for cls in classes)
