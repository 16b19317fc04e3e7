"""Breakers, for code that wants to see them or force them."""

import re
from collections import Counter
from collections.abc import Iterable

from celery import Celery

from celery_retrykit.execution.cover import cover_of
from celery_retrykit.guards.breaker import announce_change
from celery_retrykit.guards.breaker_status import BreakerList, BreakerStatus
from celery_retrykit.guards.keys import key_text
from celery_retrykit.guards.script import guard_id
from celery_retrykit.operations import activity
from celery_retrykit.policy.errors import PolicyError, brief, suggest
from celery_retrykit.policy.listeners import BreakerChange
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.task.protection import protected_tasks
from celery_retrykit.text import one_line


def breakers(app: Celery | None = None) -> list[BreakerStatus]:
    """The breakers in Redis that have seen a failure lately, or were forced; those that are not closed first."""
    listed = _list(get_runtime(app))
    return _by_urgency(listed.all() if listed else ())


def most_urgent(runtime: Runtime, limit: int) -> list[BreakerStatus]:
    """Like `breakers`, but quick however many there are. They are chosen by state, and then by name."""
    listed = _list(runtime)
    return _by_urgency(listed.first(limit) if listed else ())


def counts(runtime: Runtime, names: Iterable[str] = ()) -> Counter[tuple[str | None, str]]:
    """Count the breakers by name and state. The name None stands for all of them."""
    listed = _list(runtime)
    return Counter(listed.counts(names) if listed else {})


def with_id(runtime: Runtime, id_: str) -> BreakerStatus | None:
    listed = _list(runtime) if re.fullmatch("breaker:[0-9a-f]{32}(:[0-9a-f]{8})?", id_) else None
    return next((status for status in listed.load([id_]) if not status.is_foreign), None) if listed else None


def _list(runtime: Runtime) -> BreakerList | None:
    return BreakerList(runtime.redis_guards.breaker) if runtime.redis_guards else None


def _by_urgency(found: Iterable[BreakerStatus]) -> list[BreakerStatus]:
    return sorted(
        (status for status in found if not status.is_foreign),
        key=lambda status: (status.state == "closed", -status.held, status.name, status.key or ""),
    )


def force_breaker(
    name: str, state: str, key: object = None, *, by: str = "", app: Celery | None = None
) -> None:
    """Open a breaker until it is closed by hand (`state="open"`), or close it and let it work (`"closed"`)."""
    if state not in ("open", "closed"):
        raise ValueError(f"The state must be 'open' or 'closed', not {brief(state)}.")
    runtime, text = get_runtime(app), key_text(key)
    policies = policies_by_breaker(runtime).get(name, [])
    if policies and all((p.breaker and p.breaker.key is None) != (text is None) for p in policies):
        raise PolicyError(
            f"The breaker {name!r} {'has one for each key, so give the key' if text is None else 'has no keys'}."
        )
    force(runtime, id_of(runtime, name, text), one_line(name, 140), text and one_line(text, 100), state, by)


def force(
    runtime: Runtime, id_: str, name: str, key: str | None, state: str, by: str, seen: str | None = None
) -> bool:
    """Force a breaker. Returns False if it has changed since the person saw it. `seen` is "forced", or a state."""
    breaker = (runtime.guards or runtime.local_guards)["breaker"]
    answer = breaker.call("force", id_, state=state, name=name, key=key, by=one_line(by, 255), seen=seen)
    if answer.word == "changed":
        return False
    if runtime.guards:
        verb = "forced open" if state == "open" else "closed"
        activity.note(runtime, by, verb, f"the breaker {title_of(name, key)}", ref=id_)
    if answer.change:
        own = {
            id(listener): listener
            for p in policies_by_breaker(runtime).get(name, ())
            for listener in p.listeners
        }
        announce_change(
            BreakerChange(name, key, *answer.change), [*runtime.settings.listeners, *own.values()], by
        )
    return True


def id_of(runtime: Runtime, name: str, key: str | None) -> str:
    return guard_id("breaker", name, key, runtime.scope.suffix if runtime.guards else "")


def title_of(name: str, key: str | None) -> str:
    return name + (f"[{key}]" if key else "")


def known_keys(runtime: Runtime) -> dict[str, list[str]]:
    listed = _list(runtime)
    return listed.known_keys() if listed else {}


def warning_about_key(runtime: Runtime, name: str, key: str | None) -> str | None:
    """A warning if no job is known to have the key that is about to be forced, since it may be misspelled."""
    known = known_keys(runtime).get(name, [])
    status = with_id(runtime, id_of(runtime, name, key))
    if key is None or key in known or (status and (status.calls or status.held)):
        return None
    advice = f" {suggest(key, known[:200])}" if known else ""
    return one_line(f"No job has had the key {brief(key)} lately, so this may hold nothing.{advice}", 600)


def check_breaker_name(runtime: Runtime, name: str) -> None:
    known = set(policies_by_breaker(runtime))
    if name not in known and not any(n for (named, _), n in counts(runtime, [name]).items() if named == name):
        known |= {status.name for status in most_urgent(runtime, 100)}
        raise PolicyError(
            f"No breaker is named {brief(name)}. {suggest(name, known) if known else ''}".strip()
        )


def policies_by_breaker(runtime: Runtime) -> dict[str, list[RetryPolicy]]:
    """The policies that this process knows, under the name of their breaker."""
    registry, found = runtime.settings.registry, {}  # type: ignore[var-annotated]
    named = [(None, registry.named(name)) for name in registry.policies]
    by_task = [(task.name, cover_of(task).policy) for task in protected_tasks(runtime.app)]
    for default_name, policy in named + by_task:
        if policy.breaker and (name := policy.breaker.name or default_name):
            found.setdefault(name, []).append(policy)
    return found
