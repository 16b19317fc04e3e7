"""Pausing tasks, and resuming them. `waiting/resuming.py` wakes the jobs that were held meanwhile."""

import time
from datetime import datetime

from celery import Celery

from celery_retrykit.capture import digest
from celery_retrykit.guards.keys import key_text
from celery_retrykit.jobs.control_snapshots import update_snapshot
from celery_retrykit.operations import activity
from celery_retrykit.operations.controls.fields import check_room, control_fields, in_words_until, text
from celery_retrykit.operations.rates import check_rate
from celery_retrykit.policy.durations import DurationLike
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.control_cache import Pause


def pause(
    pattern: str,
    key: object = None,
    until: DurationLike | datetime | None = None,
    reason: str = "",
    by: str = "",
    *,
    app: Celery | None = None,
) -> None:
    """Hold the jobs of the tasks with this name or glob, or only those with this key, until they are resumed."""
    runtime = get_runtime(app)
    new = planned(runtime, pattern, key, until, reason, by)
    while not put(runtime, new, runtime.need_controls().get(Pause, new.id)):
        pass


def resume(
    pattern: str, key: object = None, by: str = "", *, rate: float | None = None, app: Celery | None = None
) -> bool:
    """End the pause that was made with this pattern and key. False if there is none."""
    runtime, rate = get_runtime(app), None if rate is None else check_rate(rate)
    while (current := find(runtime, pattern, key)) and not end(runtime, current, by, rate):
        pass
    return current is not None


def planned(runtime: Runtime, pattern: object, key: object, until: object, reason: str, by: str) -> Pause:
    """Raises PolicyError for what cannot be meant."""
    name, key = _named(pattern, key)
    new = Pause(id=digest(name, key or ""), pattern=name, key=key, **control_fields(until, reason, by))
    check_room(runtime.need_controls().all(Pause), new)
    return new


def put(runtime: Runtime, new: Pause, old: Pause | None) -> bool:
    """False if `old` is no longer what is stored."""
    since = old.since if old and old.is_on else new.since
    if not runtime.need_controls().save(
        (old or new).but(by=new.by, reason=new.reason, until=new.until, since=since, rate=None)
    ):
        return False
    update_snapshot(runtime)
    detail = " ".join(filter(None, [in_words_until(new).capitalize() + ".", new.reason]))
    activity.note(runtime, new.by, "paused", new.title, detail, new.id)
    return True


def find(runtime: Runtime, pattern: object, key: object) -> Pause | None:
    name, key = _named(pattern, key)
    found = runtime.need_controls().get(Pause, digest(name, key or ""))
    return found if found and found.is_on else None


def end(runtime: Runtime, current: Pause, by: str, rate: float | None = None) -> bool:
    if is_ended := runtime.need_controls().save(current.but(until=time.time(), rate=rate)) is not None:
        update_snapshot(runtime)
        activity.note(
            runtime, by, "resumed", current.title, f"At {rate:g} a second" if rate else "", current.id
        )
    return is_ended


def pauses(runtime: Runtime) -> list[Pause]:
    """Oldest first, with those whose jobs are still being released."""
    return sorted(runtime.controls.all(Pause) if runtime.controls else (), key=lambda each: each.since)


def count_held(runtime: Runtime, pause: Pause) -> int:
    """In all environments."""
    return sum(
        store.count_held(holder) for store in runtime.parking for holder in store.holders(pause.holder)
    )


def _named(pattern: object, key: object) -> tuple[str, str | None]:
    if not (name := text(getattr(pattern, "name", pattern), "pattern", 255)):
        raise PolicyError("name a task, or give a glob such as 'billing.*'.", "pattern")
    left, sign, right = text(key_text(key) or "", "key", 255).partition("=")
    return name, f"{left.strip()}{sign}{right.strip()}" or None
