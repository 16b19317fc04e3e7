"""Holding a job that a pause covers. It is parked with no due time, and a resume wakes it."""

import math
import time
from contextlib import suppress
from functools import partial

from celery_retrykit.execution.items import MAP_TASKS
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import Held
from celery_retrykit.jobs.describing import pause_keys
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header, Paused
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.stores.waits import HeldBy, Wait, WaitKind
from celery_retrykit.waiting.parking import park_anywhere

_OUTAGE_WAIT = 5.0


def hold_if_paused(job: Job) -> Held | None:
    if job.task.name in MAP_TASKS.values():  # each of its items is held by itself
        return None
    own = (pause for pause in job.pauses if pause.is_on and pause.names(job.task.name))
    if (pause := next((each for each in own if each.covers(partial(_keys, job))), None)) is None:
        return None
    now, runtime = time.time(), job.runtime
    place = job.header.place or now
    envelope = with_clocks_stopped(job, job.header.but(place=place))
    held_by = HeldBy(f"pause {pause.pattern}"[:255], pause.holder + runtime.scope.suffix, place)
    try:
        park_anywhere(runtime, envelope, Wait(math.inf, WaitKind.PAUSE, held_by))
    except Exception as error:  # whatever it is, the job must not run
        report_failure("Cannot park a paused job, so it asks again in a while", error)
        return Held(next=OutgoingMessage(envelope, now + _OUTAGE_WAIT, WaitKind.OUTAGE))
    return Held()


def with_clocks_stopped(job: Job, header: Header) -> Envelope:
    """The job's message for a hold that counts towards none of its limits, and in which it does not expire."""
    paused = Paused(since=time.time(), expires=job.envelope.time_in("expires", job.runtime.app.timezone))
    return job.envelope.with_headers(header.but(pause=paused, not_before=None), expires=None)


def _keys(job: Job) -> set[str]:
    with suppress(Exception):
        return pause_keys(job.runtime, job.policy, job.envelope, *job.arguments())
    return set()
