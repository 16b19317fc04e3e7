"""Holding an ordered job until it is first in its line. It spends no attempt, and its clocks stand still."""

import math
import time
from enum import Enum, auto
from typing import Final, Literal

from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import Held
from celery_retrykit.execution.pausing import with_clocks_stopped
from celery_retrykit.jobs import turns
from celery_retrykit.jobs.signatures import signature_of
from celery_retrykit.log import logger
from celery_retrykit.messages.header import Header
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.policy.decision import Failure, Reason
from celery_retrykit.runtime import Database
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.stores.turns import HOLDER
from celery_retrykit.stores.waits import HeldBy, Wait, WaitKind
from celery_retrykit.waiting.parking import park

_OUTAGE_WAIT = 2.0
#: A job that takes its turn on a worker waits this long, since another process may have one that arrived before it.
_SETTLES_IN = 0.25


class _Over(Enum):
    IS_OVER = auto()


#: Another copy of the job has run to its end.
IS_OVER: Final = _Over.IS_OVER


def wait_for_turn(job: Job) -> Held | Failure | Literal[_Over.IS_OVER] | None:
    """None if the job may run."""
    if (database := job.runtime.database) is None:
        return None
    try:
        header = _in_its_line(job)
    except Exception as error:  # from the policy's key function
        return Failure(error, final=Reason.NOT_RETRYABLE, ran=False)
    try:
        return _ask(job, database, header)
    except Exception as error:  # whatever it is, the job must not run out of turn
        report_failure("Cannot tell whether it is a job's turn, so it asks again in a while", error)
        return _comes_back(job, header, _OUTAGE_WAIT, WaitKind.OUTAGE)


def _in_its_line(job: Job) -> Header:
    """The job's own header, unless its sender took no turn for it, or an edit has changed its key."""
    header, spec = job.header, job.policy.ordered
    may_be_edited = header.generation and header.started is None
    if spec is None or (header.turn and not may_be_edited):
        return header
    call = signature_of(job.task), *job.arguments()
    line = turns.line_of(job.runtime, spec, job.task.name, job.envelope.tenant, call)
    if header.turn and header.turn.line == line:
        return header
    return header.in_line(line, spec.on_give_up == "skip", job.mode.arrived_at)


def _ask(job: Job, database: Database, header: Header) -> Held | Literal[_Over.IS_OVER] | None:
    store, own = database.turns, turns.as_new(job.envelope, header)
    if header is not job.header:
        turns.leave(job.runtime, job.header)
    elif store.begin(own):
        return None
    stored = store.get(own.id)
    if stored and stored.line is None:
        if header.may_be_a_copy_of(stored.job, stored.changed):
            logger.info("%s[%s]: dropped, since another copy of it has run", job.task.name, own.task_id)
            return IS_OVER
        store.forget_finished(own.id)
    if not (stored and stored.line) or header is not job.header:
        store.add(own)
        # After an outage, the jobs that arrived before this one are coming back at other times.
        is_late = own.place is not None and time.time() - own.place > _OUTAGE_WAIT
        return _comes_back(job, header, _SETTLES_IN + is_late * 2 * _OUTAGE_WAIT, WaitKind.SCHEDULED)
    if stored.parked_as != own.parked_as:
        store.rename(own)
    return _hold(job, database, own.line)


def _hold(job: Job, database: Database, line: str) -> Held:
    name = (job.policy.ordered and job.policy.ordered.name) or job.task.name
    wait = Wait(math.inf, WaitKind.ORDER, HeldBy(f"order {name}"[:255], HOLDER, time.time()))
    park(job.runtime, database.parking, with_clocks_stopped(job, job.header), wait)
    try:
        turns.wake_first(job.runtime, line)  # the job before it may have ended meanwhile
    except Exception as error:  # it is parked, and an error would make a second copy
        report_failure("Cannot look whether a held job's turn has come; the leader will", error)
    return Held()


def _comes_back(job: Job, header: Header, seconds: float, kind: WaitKind) -> Held:
    return Held(next=OutgoingMessage(with_clocks_stopped(job, header), time.time() + seconds, kind))
