"""A policy in words. Whatever changes whether or when a job runs again is said, unless it is the default."""

from collections.abc import Iterator
from typing import Any

from celery_retrykit.policy.backoff import Backoff, Computed, Exponential, Fixed, Linear, Random, Steps
from celery_retrykit.policy.durations import in_words
from celery_retrykit.policy.guards import GUARDS
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.policy.rules import Rule

_MOST_WAITS = 10_000
_DEFAULT = RetryPolicy()
_ACTIONS = {"retry": "is retried", "snooze": "snoozes", "give_up": "gives up", "discard": "is discarded"}


def describe(policy: RetryPolicy) -> str:
    """Such as '16 attempts over about 4.1 h, then a row'."""
    ending = "then a row" if policy.on_give_up == "store" else "then discarded"
    sentence = ", ".join(
        [_attempts(policy), *_errors(policy), ending + " that holds its chord" * policy.hold_chord]
    )
    rules = [f"{'else ' if index else 'but '}{_rule(rule)}" for index, rule in enumerate(policy.rules)]
    return "; ".join([sentence, *rules, *_rest(policy)])


def _attempts(policy: RetryPolicy) -> str:
    if policy.max_attempts == 1:
        return "1 attempt"
    limit = f"{policy.max_attempts or 'unlimited'} attempts"
    within = "" if policy.max_elapsed is None else f" within {in_words(policy.max_elapsed)}"
    if isinstance(policy.backoff, Computed | Random):
        return f"{limit}{within} with {_waits(policy.backoff)}"
    if len(waits := policy.schedule(_MOST_WAITS)) == _MOST_WAITS:
        return limit + within
    jitter = getattr(policy.backoff, "jitter", 0)
    span = f"over {'at most' if jitter in ('full', 'equal') else 'about'} {in_words(sum(waits))}"
    if jitter == "decorrelated" or (within and jitter in ("full", "equal")):  # the plain schedule says little
        return f"{limit}{within} with {_waits(policy.backoff)}"
    return f"{len(waits) + 1} attempt{'s' * bool(waits)} {span}"


def _errors(policy: RetryPolicy) -> Iterator[str]:
    causes = " (or caused by one)" * policy.match_causes
    if not policy.retry_on:
        yield "on no error unless the task asks"
    elif policy.retry_on != (Exception,):
        yield f"on {_names(policy.retry_on)}{causes}"
    elif policy.retry_on_status is not None or policy.retry_if or policy.never_retry_on:
        yield "on any error"
    if policy.never_retry_on:
        yield f"never on {_names(policy.never_retry_on)}{causes}"
    if policy.retry_on and policy.retry_on_status is not None:
        yield f"except one with an HTTP status{_joined(' other than ', policy.retry_on_status)}"
    if policy.retry_on and policy.retry_if:
        yield f"if {_name(policy.retry_if)} agrees"
    if policy.retry_on_result:
        last = "" if policy.fail_on_result else " (the last one is returned)"
        yield f"and on a result that {_name(policy.retry_on_result)} rejects{last}"


def _rule(rule: Rule) -> str:
    subject = _names(rule.on) if rule.on else "an error"
    subject += _joined(" with HTTP ", rule.status or ()) + (
        f" that {_name(rule.when)} picks" if rule.when else ""
    )
    limit = f" for up to {rule.max_attempts} runs" if rule.max_attempts else ""
    return f"{subject} {_ACTIONS[rule.action]}{limit}" + (
        f" with {_waits(rule.backoff)}" if rule.backoff else ""
    )


def _rest(policy: RetryPolicy) -> Iterator[str]:
    if not policy.retry_after:
        yield "Retry-After is ignored"
    elif policy.max_retry_after != _DEFAULT.max_retry_after:
        yield f"Retry-After counts up to {in_words(policy.max_retry_after)}"
    if policy.retry_queue:
        yield f"retries go to the queue {policy.retry_queue}"
    if policy.on_crash == "give_up":
        yield "never runs again after a crash"
    elif policy.max_crashes != _DEFAULT.max_crashes:
        yield f"gives up at crash {policy.max_crashes}"
    if policy.max_hold != _DEFAULT.max_hold:
        yield f"is held or snoozed for at most {in_words(policy.max_hold)}"
    if unique := policy.unique:
        key = "its arguments" if unique.key is None else _name(unique.key)
        second = "is dropped" if unique.on_conflict == "drop" else "replaces one that waits for its countdown"
        yield f"is unique by {key} for up to {in_words(unique.ttl)}, and a second send {second}"
    if guards := [kind for kind in GUARDS if getattr(policy, kind)]:
        yield f"guarded by {'/'.join(guards)}"


def _waits(backoff: Backoff) -> str:
    match backoff:
        case Fixed():
            return f"waits of {in_words(backoff.delay)}"
        case Random():
            return f"random waits of {in_words(backoff.min)} to {in_words(backoff.max)}"
        case Steps():
            return f"waits of {', '.join(map(in_words, backoff.delays))}"
        case Linear() | Exponential():
            cap = "" if backoff.max is None else f" to at most {in_words(backoff.max)}"
            return f"waits that grow from about {in_words(backoff.initial)}{cap}"
    return f"waits from {_name(getattr(backoff, 'path', type(backoff)))}"


def _joined(lead: str, statuses: tuple[int | str, ...]) -> str:
    return lead + "/".join(map(str, statuses)) if statuses else ""


def _names(classes: tuple[Any, ...]) -> str:
    return "/".join(map(_name, classes))


def _name(thing: Any) -> str:
    name = thing if isinstance(thing, str) else getattr(thing, "__name__", "<")
    return "a function" if name.startswith("<") else name
