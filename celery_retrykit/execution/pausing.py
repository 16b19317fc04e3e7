"""Holding a job that a pause covers. It is parked for good, in the pause's lane, until a dispatcher releases it."""

import time
from contextlib import suppress
from functools import partial

from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import Held
from celery_retrykit.jobs.describing import keys_of
from celery_retrykit.jobs.sending import Outgoing, first_that_works, park
from celery_retrykit.jobs.signatures import parameters_of
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.header import Paused
from celery_retrykit.redaction import by_name
from celery_retrykit.stores.index import text_of
from celery_retrykit.stores.parking import FOR_GOOD

_OUTAGE_WAIT = 5.0


def hold_if_paused(job: Job) -> Held | None:
    own = (pause for pause in job.pauses if pause.is_on and pause.names(job.task.name))
    if (pause := next((each for each in own if each.covers(partial(_keys, job))), None)) is None:
        return None
    now, runtime = time.time(), job.runtime
    paused = Paused(since=now, expires=job.envelope.time_in("expires", runtime.app.timezone))
    header = job.header.but(pause=paused, ticket=job.header.ticket or now, not_before=None)
    envelope = job.envelope.with_headers(header, expires=None)
    held = Outgoing(
        envelope, (header.ticket or now) + FOR_GOOD, f"pause {pause.pattern}"[:255], lane=pause.lane
    )
    try:
        first_that_works([partial(park, runtime, store, held) for store in runtime.parking])
    except Exception as error:
        warn_rarely("Cannot park a paused job, so it asks again in a while", error)
        return Held(next=Outgoing(envelope, now + _OUTAGE_WAIT, "outage"))
    return Held()


def _keys(job: Job) -> set[str]:
    """Its label and its guards' keys or, with none of those, its arguments. Any argument counts as `name=value`."""
    with suppress(Exception):
        args, kwargs = job.arguments()
        named = by_name(parameters_of(job.task), args, kwargs)
        values = {name: text_of(value) for name, value in named.items() if not isinstance(value, dict | list)}
        own = {text for _, text in keys_of(job.runtime, job.policy, job.envelope, args, kwargs)}
        return (own or set(values.values())) | {f"{name}={text}" for name, text in values.items()}
    return set()
