"""Breakers, for code that wants to see them or force them."""

from celery import Celery

from celery_retrykit.guards.breaker import BreakerStatus
from celery_retrykit.guards.gate import announce_change, key_text
from celery_retrykit.guards.script import guard_id
from celery_retrykit.jobs.kit import Kit, get_kit
from celery_retrykit.policy.errors import PolicyError, brief, suggest
from celery_retrykit.policy.listeners import BreakerChange
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.text import one_line


def breakers(app: Celery | None = None) -> list[BreakerStatus]:
    """The breakers in Redis that have seen a failure lately, or were forced; those that are not closed first."""
    guards = get_kit(app).redis_guards
    found = guards.breaker.statuses() if guards else ()
    return sorted(
        found, key=lambda status: (status.state == "closed", -status.held, status.name, status.key or "")
    )


def force_breaker(
    name: str, state: str, key: object = None, *, by: str = "", app: Celery | None = None
) -> None:
    """Open a breaker until it is closed by hand (`state="open"`), or close it and let it work (`"closed"`)."""
    if state not in ("open", "closed"):
        raise ValueError(f"The state must be 'open' or 'closed', not {brief(state)}.")
    kit, text = get_kit(app), key_text(key)
    policies = policies_by_breaker(kit).get(name, [])
    if policies and all((p.breaker and p.breaker.key is None) != (text is None) for p in policies):
        raise PolicyError(
            f"The breaker {name!r} {'has one for each key, so give the key' if text is None else 'has no keys'}."
        )
    force(kit, guard_id("breaker", name, text), one_line(name, 140), text and one_line(text, 100), state, by)


def force(kit: Kit, id_: str, name: str, key: str | None, state: str, by: str) -> None:
    answer = (kit.guards or kit.local_guards)["breaker"].call("force", id_, state=state, name=name, key=key)
    if answer.change:
        own = {
            id(listener): listener for p in policies_by_breaker(kit).get(name, ()) for listener in p.listeners
        }
        announce_change(
            BreakerChange(name, key, *answer.change), [*kit.settings.listeners, *own.values()], by
        )


def check_breaker_name(kit: Kit, name: str) -> None:
    known = {*policies_by_breaker(kit), *(status.name for status in breakers(kit.app))}
    if name not in known:
        raise PolicyError(
            f"No breaker is named {brief(name)}. {suggest(name, known) if known else ''}".strip()
        )


def policies_by_breaker(kit: Kit) -> dict[str, list[RetryPolicy]]:
    """The policies that this process knows, under the name of their breaker."""
    registry, found = kit.settings.registry, {}  # type: ignore[var-annotated]
    named = [(None, registry.named(name)) for name in registry.policies]
    tasks = [task for task in kit.app.tasks.values() if getattr(task, "retries_by_policy", False)]
    for default_name, policy in named + [
        (t.name, registry.for_task(t.name, getattr(t, "policy", None))) for t in tasks
    ]:
        if policy.breaker and (name := policy.breaker.name or default_name):
            found.setdefault(name, []).append(policy)
    return found
