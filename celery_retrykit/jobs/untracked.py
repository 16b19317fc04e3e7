"""Telling people that jobs go untracked. Where there is a Redis, it can be told while the database is down."""

import time
from datetime import UTC, datetime

from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.facts import Moment

#: A shorter failure is not worth a word, and a longer one is noted this often.
NOTE_EVERY = 10.0


class _Untracked(Moment):
    """A process has been unable to write to the tracked jobs since then."""

    prefix, kept_for = "untracked", 4 * NOTE_EVERY


class _WasUntracked(Moment):
    """The start or the end of the last such time."""

    prefix, kept_for = "was-untracked", 3600.0


def note_failing(runtime: Runtime, since: float) -> None:
    """Of several processes, the first to fail gives the time."""
    facts, moment = runtime.detached.facts, _Untracked(runtime.scope.suffix)
    with unless_down("Cannot note that jobs go untracked"):
        facts.note_time(moment, min(since, facts.time_of(moment) or since))


def note_over(runtime: Runtime, since: float) -> None:
    facts, suffix = runtime.detached.facts, runtime.scope.suffix
    with unless_down("Cannot note that jobs are tracked again"):
        start, end = _WasUntracked(f"from{suffix}"), _WasUntracked(f"until{suffix}")
        if since < facts.time_of(end):  # another process has told of the same outage
            since = min(since, facts.time_of(start))
        facts.note_time(start, since)
        facts.note_time(end, time.time())
        facts.forget(_Untracked(suffix))


def trouble(runtime: Runtime) -> str | None:
    """A sentence for as long as jobs go untracked."""
    own = runtime.origin.update_buffer and runtime.origin.update_buffer.failing_since
    since = own if own and time.time() - own > NOTE_EVERY else 0.0
    with unless_down("Cannot ask whether jobs go untracked"):
        since = runtime.facts.time_of(_Untracked(runtime.scope.suffix)) or since
    if not since:
        return None
    return f"Jobs have gone untracked since {_clock(since)}, because the database takes no writes. They still run."


def past_trouble(runtime: Runtime) -> str | None:
    """A sentence for an hour afterwards."""
    facts, suffix = runtime.facts, runtime.scope.suffix
    if not (since := facts.time_of(_WasUntracked(f"from{suffix}"))):
        return None
    until = facts.time_of(_WasUntracked(f"until{suffix}"))
    return (
        f"Jobs went untracked from {_clock(since)} until {_clock(until or time.time())}, "
        "because the database took no writes. A search may miss some jobs of that time."
    )


def _clock(moment: float) -> str:
    return f"{datetime.fromtimestamp(moment, UTC):%Y-%m-%d %H:%M:%S} UTC"
