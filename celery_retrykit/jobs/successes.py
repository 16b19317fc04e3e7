"""When a task last succeeded. It is noted only for a policy with `auto_requeue`, and for `every` in EXPECT."""

import time
from collections import OrderedDict

from celery_retrykit.capture import digest
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime
from celery_retrykit.settings import matches
from celery_retrykit.stores.facts import ExpectedSuccess, Facts, LastSuccess, Moment

#: A process notes no more than one success of a task and part in this many seconds.
_EVERY = 1.0
_noted: OrderedDict[Moment, float] = OrderedDict()


def _fact(runtime: Runtime, task_name: str, label: str) -> LastSuccess:
    return LastSuccess(digest(task_name, label) + runtime.scope.suffix)


def _is_due(fact: Moment, now: float, every: float) -> bool:
    if now - _noted.get(fact, 0) < every:
        return False
    _noted[fact] = now
    if len(_noted) > 10_000:
        _noted.popitem(last=False)
    return True


def note_success(runtime: Runtime, task_name: str, label: str) -> None:
    fact, now = _fact(runtime, task_name, label), time.time()
    if not _is_due(fact, now, _EVERY):
        return
    try:
        runtime.facts.note_time(fact, now)
    except Exception as error:  # it must not change the job's outcome
        report_failure("Cannot note a success, so an automatic requeue may start later", error)


def last_success(runtime: Runtime, task_name: str, label: str) -> float:
    return runtime.facts.time_of(_fact(runtime, task_name, label))


def _expected(runtime: Runtime, name: str) -> ExpectedSuccess:
    return ExpectedSuccess(digest(name) + runtime.scope.suffix)


def _every_store(runtime: Runtime) -> list[Facts]:
    """Both Redis and the database, so that neither an outage nor a wipe makes a daily task look late."""
    if runtime.database and runtime.facts.store is not runtime.database.facts:
        return [runtime.facts, Facts(runtime.database.facts)]
    return [runtime.facts]


def note_expected_success(runtime: Runtime, task_name: str) -> None:
    """Also under each glob that matches, for a leader that does not have the task."""
    settings, now = runtime.settings, time.time()
    every = settings.expectation_of(task_name).every
    if not (every and _is_due(_expected(runtime, task_name), now, min(every / 100, 60))):
        return
    globs = {name: each.every for name, each in settings.EXPECT.items() if matches(task_name, [name])}
    for facts in _every_store(runtime):
        try:
            for name, period in (globs | {task_name: every}).items():
                if period:
                    facts.note_time(_expected(runtime, name), now, period + ExpectedSuccess.kept_for)
        except Exception as error:  # it must not change the job's outcome
            report_failure("Cannot note a success, so EXPECT may raise a false alert", error)


def last_expected_successes(runtime: Runtime, names: list[str]) -> dict[str, float]:
    """In seconds since the epoch, or 0 where none is known."""
    times = [facts.times_of([_expected(runtime, name) for name in names]) for facts in _every_store(runtime)]
    return {name: max(found) for name, *found in zip(names, *times, strict=True)}
