"""Pausing tasks, resuming them, and releasing the jobs that were held meanwhile."""

import heapq
import math
import time
from collections import Counter
from contextlib import suppress
from datetime import datetime

from celery import Celery

from celery_retrykit.capture import digest
from celery_retrykit.execution.cover import is_protected
from celery_retrykit.guards.gate import key_text
from celery_retrykit.jobs.signatures import is_celerys_own, signature_of
from celery_retrykit.operations import activity
from celery_retrykit.operations.batches import check_rate
from celery_retrykit.operations.orders import check_room, in_words_until, order_fields, text
from celery_retrykit.policy.durations import DurationLike
from celery_retrykit.policy.errors import PolicyError, brief, suggest
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.orders import Pause

#: A resume releases this many jobs a second, twice as many every two seconds, and at most the last.
_FIRST_PACE, _DOUBLES_EVERY, _TOP_PACE = 10, 2.0, 200
_LEASE, _STEP = 10.0, 1.0
#: By then, every worker knows of a resume, and has parked what it was about to.
_KNOWN_AFTER = 1.0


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
    new = Pause(id=digest(name, key or ""), pattern=name, key=key, **order_fields(until, reason, by))
    check_room(runtime.need_controls().all(Pause), new)
    return new


def put(runtime: Runtime, new: Pause, old: Pause | None) -> bool:
    """False if `old` is no longer what is stored."""
    since = old.since if old and old.is_on else new.since
    if not runtime.need_controls().save(
        (old or new).but(by=new.by, reason=new.reason, until=new.until, since=since, rate=None)
    ):
        return False
    detail = " ".join(filter(None, [in_words_until(new).capitalize() + ".", new.reason]))
    activity.note(runtime, new.by, "paused", new.title, detail, new.id)
    return True


def find(runtime: Runtime, pattern: object, key: object) -> Pause | None:
    name, key = _named(pattern, key)
    found = runtime.need_controls().get(Pause, digest(name, key or ""))
    return found if found and found.is_on else None


def end(runtime: Runtime, current: Pause, by: str, rate: float | None = None) -> bool:
    if is_ended := runtime.need_controls().save(current.but(until=time.time(), rate=rate)) is not None:
        activity.note(
            runtime, by, "resumed", current.title, f"At {rate:g} a second" if rate else "", current.id
        )
    return is_ended


def pauses(runtime: Runtime) -> list[Pause]:
    """Oldest first, with those whose jobs are still being released."""
    return sorted(runtime.controls.all(Pause) if runtime.controls else (), key=lambda each: each.since)


def held_by_lane(runtime: Runtime) -> Counter[str]:
    return sum((Counter(store.paused()) for store in runtime.parking), Counter[str]())


def doubt_about(runtime: Runtime, pause: Pause) -> str | None:
    """The caller has imported the tasks that a worker would."""
    tasks = {name: task for name, task in runtime.app.tasks.items() if not is_celerys_own(name)}
    if not (named := [name for name in tasks if pause.names(name)]):
        advice = suggest(pause.pattern, tasks) if tasks else ""
        return f"No task here matches {brief(pause.pattern)}, so this may hold nothing. {advice}".strip()[
            :1000
        ]
    if bare := sorted(name for name in named if not is_protected(tasks[name])):
        return (
            f"These go on running, since retrykit does not cover them (see PROTECT): {', '.join(bare[:10])}."
        )
    name, is_named, _ = (pause.key or "").partition("=")
    known = [each for task in named for each in signature_of(tasks[task]).parameters.values()]
    if is_named and not any(each.name == name or each.kind == each.VAR_KEYWORD for each in known):
        advice = suggest(name, [each.name for each in known])
        return f"No such task takes {brief(name)}, so this may hold nothing. {advice}".strip()
    return None


def _named(pattern: object, key: object) -> tuple[str, str | None]:
    if not (name := text(getattr(pattern, "name", pattern), "pattern", 255)):
        raise PolicyError("name a task, or give a glob such as 'billing.*'.", "pattern")
    left, sign, right = text(key_text(key) or "", "key", 255).partition("=")
    return name, f"{left.strip()}{sign}{right.strip()}" or None


def release_resumed(runtime: Runtime) -> float:
    """The dispatcher's duty. It goes by the jobs, so none is left behind by a record that is gone."""
    controls, now = runtime.need_controls(), time.time()
    known = {each.lane: each for each in controls.all(Pause)}
    lanes, trouble = set[str](), None
    for store in runtime.parking:
        try:
            lanes |= set(store.paused(False))
        except Exception as error:
            trouble = error
    for lane in lanes:
        own = known.get(lane)
        if own is None or (own.until is not None and now > own.until + _KNOWN_AFTER):
            _release(runtime, lane, _pace(own, now))
    if trouble:
        raise trouble
    for each in known.values():
        if each.lane not in lanes and each.until is not None and now > each.until + 5 * _KNOWN_AFTER:
            controls.delete(each)
            controls.forget_turn(f"release {each.lane}")
    return _STEP / 4 if any(lane not in known or not known[lane].is_on for lane in lanes) else _STEP


def _pace(pause: Pause | None, now: float) -> float:
    if pause is None or pause.until is None:
        return _FIRST_PACE
    doublings = min((now - pause.until - _KNOWN_AFTER) / _DOUBLES_EVERY, 10)
    return pause.rate or min(_FIRST_PACE * math.pow(2, doublings), _TOP_PACE)


def _release(runtime: Runtime, lane: str, pace: float) -> None:
    """One second's worth, spread over that second."""
    count = min(math.ceil(pace * _STEP), 10 * _TOP_PACE)
    if runtime.need_controls().take_turn(f"release {lane}", count / pace) is None:
        return
    firsts = []
    for store in runtime.parking:
        with suppress(Exception):  # the caller reports a store that is down
            firsts += [
                (job.due, job.key, store)
                for job in store.look_up(store.first_paused(lane, count))
                if not runtime.scope.is_foreign(job.environment)
            ]
    started = time.time()
    for number, (_, key, store) in enumerate(heapq.nsmallest(count, firsts, key=lambda each: each[0])):
        if job := store.claim(key, _LEASE):
            store.release([job], max(started + number / pace - time.time(), 0))
