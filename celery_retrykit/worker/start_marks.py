"""At most once, with nothing lost: a child marks a run as begun, and the message stays unacknowledged all the same.

A copy of the message that finds no mark runs. One that finds a mark waits for as long as the worker that made it is
alive: it is dropped when the run ends, and taken for a crash if that worker dies first. This is the child's side;
worker/once.py has the main process's.
"""

import time
from dataclasses import replace

from celery.exceptions import WorkerLostError

from celery_retrykit.capture import capture, digest
from celery_retrykit.execution.job import Job
from celery_retrykit.jobs.sending import Outgoing
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.messages.work import CrashToJudge, Doubt
from celery_retrykit.stores.parking import Counters
from celery_retrykit.worker.arrival import Arrival

#: A mark holds one of these, or else the number of the worker whose run is under way.
ENDED, CUT_OFF = 0, 1
#: How long a mark outlives a worker that has died.
MARK_TTL = 7 * 86400.0

#: After a store's outage, a live worker needs a moment to say that it is.
_MISSES = 2
_SOON, _LATEST = 3.0, 60.0


class NotToRun(Exception):
    """To the main process: this copy did not run. Its argument is the Outgoing that replaces it, or None."""


class Unmarked(Exception):
    """To the main process: no mark can be made now, so leave a watcher with the broker, and run the job then."""


def alive(owner: int) -> str:
    return f"alive:{owner}"


def watcher(envelope: Envelope, header: Header, doubt: Doubt, delays: int = 0) -> Outgoing:
    """The message that becomes a crash unless the run is seen to end."""
    crash = capture(WorkerLostError("The worker died during this job."))
    if not (header.started or header.generation):  # it may have no id yet, and its watchers must share a row
        header = header.but(job=digest(doubt.mark, str(doubt.owner)))
    header = header.but(work=CrashToJudge(crash=crash, doubt=doubt, delays=delays + 1), is_doubtful=True)
    wait = _SOON if doubt.misses else min(_SOON + delays, _LATEST)
    return Outgoing(envelope.with_headers(header), time.time() + wait, "running")


def begin(job: Job, arrival: Arrival) -> Job:
    """The job, if it is to run or to be judged as a crash. Otherwise raises."""
    work, counters = job.header.work, job.runtime.counters
    if counters and isinstance(work, CrashToJudge) and work.doubt:
        return _watch(job, counters, work.doubt, work.delays)
    if counters is None or arrival.mark is None:
        return job
    may_have_begun = arrival.redelivered or arrival.is_resent
    try:
        # A claim that hangs may still be made, and would then be taken for a run. A read that hangs is harmless.
        found = counters.read(arrival.mark) if may_have_begun else None
        if found is None:
            found = counters.claim(arrival.mark, arrival.owner, MARK_TTL, not may_have_begun)
    except Exception as error:
        warn_rarely(
            "Cannot mark the start of a job; those that may have begun before wait until it can", error
        )
        if not may_have_begun:
            raise Unmarked from None
        eta = job.header.eta if arrival.is_resent else job.envelope.headers.get("eta")
        later = job.envelope.with_headers(job.header.but(is_doubtful=True, eta=eta))
        raise NotToRun(Outgoing(later, time.time() + _SOON, "outage")) from None
    if found is not None:
        return _watch(job, counters, Doubt(mark=arrival.mark, owner=found, is_marked=True), 0)
    return replace(job, header=job.header.but(is_doubtful=False)) if job.header.is_doubtful else job


def _watch(job: Job, counters: Counters, doubt: Doubt, delays: int) -> Job:
    try:
        found = counters.read(doubt.mark)
        is_alive = counters.present([alive(doubt.owner if found is None else found)])
    except Exception as error:
        warn_rarely("Cannot tell whether a job is still running; it will be asked again", error)
        raise NotToRun(watcher(job.envelope, job.header, doubt.but(misses=0), delays)) from None
    if found == ENDED or (found is None and doubt.is_marked and is_alive):  # its worker removes it at the end
        raise NotToRun(None)
    doubt = doubt.but(misses=0 if is_alive else doubt.misses + 1)
    if doubt.misses < _MISSES:
        raise NotToRun(watcher(job.envelope, job.header, doubt, delays))
    return job
