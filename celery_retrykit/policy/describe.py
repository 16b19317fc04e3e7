"""A policy in words. Whatever changes whether or when a job runs again is said, unless it is the default."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, NamedTuple

from celery_retrykit.policy.backoff import Backoff, Computed, Exponential, Fixed, Linear, Random, Steps
from celery_retrykit.policy.durations import in_words
from celery_retrykit.policy.guards import GUARDS, GuardSpec
from celery_retrykit.policy.progress import Progress
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.policy.rules import Rule

_MOST_WAITS = 10_000
_LISTED = 20
_DEFAULT = RetryPolicy()
_ACTIONS = {"retry": "is retried", "snooze": "snoozes", "give_up": "gives up", "discard": "is discarded"}


def describe(policy: RetryPolicy) -> str:
    """Such as '16 attempts over about 4.1 h, then a row'."""
    rules = [f"{'else ' if index else 'but '}{_rule(rule)}" for index, rule in enumerate(policy.rules)]
    guards = "/".join(kind for kind in GUARDS if getattr(policy, kind))
    return "; ".join([_gist(policy), *rules, *_rest(policy), *([f"guarded by {guards}"] if guards else [])])


class Explanation(NamedTuple):
    """The same at more length, in parts."""

    gist: str
    waits: str
    rules: tuple[str, ...]
    guards: tuple[str, ...]
    rest: tuple[str, ...]


def explain(policy: RetryPolicy) -> Explanation:
    count = len(policy.schedule(_LISTED + 1)) if not isinstance(policy.backoff, Computed) else 1
    rules = tuple(_rule_at_length(rule, policy) for rule in policy.rules)
    return Explanation(
        _gist(policy), _spans(policy.backoff, count), rules, tuple(_guards(policy)), tuple(_rest(policy))
    )


def _gist(policy: RetryPolicy) -> str:
    ending = "then a row" if policy.on_give_up == "store" else "then discarded"
    return ", ".join(
        [_attempts(policy), *_errors(policy), ending + (" that holds its chord" if policy.hold_chord else "")]
    )


def _spans(backoff: Backoff, count: int) -> str:
    """The first waits, each with its range. Such as '800 ms to 1.2 s, then 2 s (3 times)'."""
    if isinstance(backoff, Computed):
        return _waits(backoff).removeprefix("waits ") if count else ""
    context, spans = Progress("", 0.0), []
    for n in range(1, min(count, _LISTED) + 1):
        low, context.previous_wait = backoff.span(n, context)
        spans.append(" to ".join(dict.fromkeys(map(in_words, (low, context.previous_wait)))))
    runs = [(span, len(list(alike))) for span, alike in groupby(spans)]
    words = [span + (f" ({times} times)" if times > 1 else "") for span, times in runs]
    if count > _LISTED:
        words[-1] = f"{runs[-1][0]}, and so on"
    return ", ".join(words)


def _rule_at_length(rule: Rule, policy: RetryPolicy) -> str:
    if rule.action in ("give_up", "discard"):
        return _rule(rule)
    limits = (rule.max_attempts, policy.max_attempts if rule.action == "retry" else None)
    count = min(filter(None, limits), default=_LISTED + 2) - 1
    waits = _spans(rule.backoff or policy.backoff, count)
    return _rule(rule.model_copy(update={"backoff": None})) + (f". Waits: {waits}" if waits else "")


def _guards(policy: RetryPolicy) -> Iterator[str]:
    def scope(spec: GuardSpec) -> str:
        return (f" {spec.name!r}" if spec.name else "") + (
            f", for each {_name(spec.key)}" if spec.key else ""
        )

    if once := policy.idempotency:
        yield f"Idempotency{scope(once)}: one job runs, and others get its result for {in_words(once.ttl)}"
    if permits := policy.concurrency:
        yield f"Concurrency{scope(permits)}: at most {permits.limit:,} running at once"
    if breaker := policy.breaker:
        yield (
            f"Breaker{scope(breaker)}: opens when {breaker.failure_rate:.0%} of the last {breaker.window} calls fail, "
            f"once it has seen {breaker.calls_needed}. It holds jobs for {in_words(breaker.open_for)}, "
            f"and then tries {breaker.probes}"
        )
    if rate := policy.rate:
        yield (
            f"Rate{scope(rate)}: at most {rate.limit} over all workers"
            + (f", in bursts of {rate.burst:,}" if rate.burst > 1 else "")
        )
    if budget := policy.budget:
        yield (
            f"Budget{scope(budget)}: retries stay within {budget.ratio:.0%} of the first attempts, "
            f"plus {budget.min_per_second:g} a second"
        )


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
    return f"{len(waits) + 1} attempt{'s' if waits else ''} {span}"


def _errors(policy: RetryPolicy) -> Iterator[str]:
    causes = " (or caused by one)" if policy.match_causes else ""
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
    if ordered := policy.ordered:
        whose = f" for each {_name(ordered.key)}" if ordered.key else ""
        later = "wait" if ordered.on_give_up == "hold" else "go on"
        yield f"runs in order{whose}, and the later jobs {later} if one gives up"
    if auto := policy.auto_requeue:
        yield (
            f"is requeued by itself once its cause has gone, for {in_words(auto.within)}, "
            f"up to {auto.times} time{'s' if auto.times > 1 else ''} and at {auto.rate:g} a second"
        )
    if policy.label:
        yield f"incidents are split by {_name(policy.label)}"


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
