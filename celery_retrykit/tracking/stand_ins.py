"""While its store is down, a start mark waits on the broker, as a message that stands in for the running job.

The job's own worker drops that message once the job has ended. Any other sends it round again until the store is
back, and then writes the mark. If a worker must stop before the store is back, the ends of its jobs travel in the
same way.
"""

import time

from celery_retrykit.jobs import rows
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.sequence import untracked
from celery_retrykit.messages.work import CrashToJudge, MarkReference
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.stores.starts import KEEP_IF_UNSURE, StartMark
from celery_retrykit.stores.waits import WaitKind
from celery_retrykit.tracking.crashes import worker_died
from celery_retrykit.tracking.heartbeat import worker_name

_FIRST_WAIT, _LONGEST_WAIT = 3.0, 30.0


def stand_in(envelope: Envelope, reference: MarkReference, delays: int = 0) -> OutgoingMessage:
    work = CrashToJudge(crash=worker_died(), delays=delays + 1).but(reference=reference)
    header = envelope.header().but(work=work, may_be_duplicate=True)
    wait = _FIRST_WAIT if reference.has_ended else min(_FIRST_WAIT + delays, _LONGEST_WAIT)
    return OutgoingMessage(
        untracked(envelope.with_headers(header)),
        time.time() + wait,
        WaitKind.OUTAGE if reference.has_ended else WaitKind.RUNNING,
    )


def write_mark(runtime: Runtime, envelope: Envelope, reference: MarkReference) -> OutgoingMessage | None:
    """For a stand-in that has arrived. Returns its next message if the store is still down."""
    work = envelope.header().work
    try:
        if reference.has_ended:
            _write_end(runtime, envelope, reference)
        elif not take_over_old_mark(runtime, envelope, reference.mark) and not reference.is_marked:
            _write(runtime, envelope, reference.mark, reference.owner)
    except Exception as error:
        warn_rarely("Cannot mark the start of a job; a message stands in for the mark until it can", error)
        return stand_in(envelope, reference, work.delays if work else 0)
    return None


def take_over_old_mark(runtime: Runtime, envelope: Envelope, key: str) -> bool:
    """Whether version 0.2 has begun this job. If it did not end it, the job gets a mark of today's format."""
    owner = runtime.facts.old_start_mark(key)
    if owner:
        _write(runtime, envelope, key, owner)
    return owner is not None


def _write_end(runtime: Runtime, envelope: Envelope, reference: MarkReference) -> None:
    worker = worker_name(reference.owner, runtime.scope)
    if runtime.starts and runtime.starts.close([reference.mark], worker, KEEP_IF_UNSURE):
        rows.withdraw_crash(runtime, envelope.header())


def _write(runtime: Runtime, envelope: Envelope, key: str, owner: int) -> None:
    job = envelope.with_headers(envelope.header().but(work=None, may_be_duplicate=False))
    if runtime.starts and not runtime.starts.has(key):
        runtime.starts.begin(StartMark(key, worker_name(owner, runtime.scope), "", runtime.codec.dump(job)))
