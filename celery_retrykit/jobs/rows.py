"""Every change that a job's own progress makes to its row.

Each is conditional on the job's generation, so a stale duplicate cannot undo what happened since.
"""

import heapq
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery_retrykit.capture import TRACEBACK_LIMIT, ErrorText, capture, digest, type_of
from celery_retrykit.jobs import progress, reservations, tombstones, tracking, turns, unique_keys
from celery_retrykit.jobs.counting import count_give_up
from celery_retrykit.jobs.describing import describe
from celery_retrykit.jobs.signatures import own_secret_names, parameters_of
from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.messages.work import Ending
from celery_retrykit.outages import is_outage
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.policy.decision import Reason
from celery_retrykit.policy.resuming import StepInterrupted
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import FailureStore, Row, Status
from celery_retrykit.stores.index import INCOMPLETE, About
from celery_retrykit.stores.tracked import State
from celery_retrykit.text import clean, one_line

EVENT_LIMIT = 200
#: The event in a row's history for an attempt that ended after its job was discarded.
LATE_END = "ended_after_discard"
#: The event for a job whose worker was taken for dead, but was alive.
NOT_CRASHED = "not_crashed"
_NAME_LIMIT = 255
_MOST_CONFLICTS = 20
_AWAITED = (Status.REQUEUED,)


def event(name: str, **details: Any) -> dict[str, Any]:
    """An entry for a row's history."""
    return {"event": name, "at": datetime.now(UTC).isoformat(), **{k: v for k, v in details.items() if v}}


def with_events(row: Row, *events: dict[str, Any], **changes: Any) -> Row:
    history = [*row.history, *events]
    if "status" in changes:
        changes["changed_at"] = datetime.now(UTC)
    return replace(row, history=history[:1] + history[1:][1 - EVENT_LIMIT :], **changes)


def change(
    store: FailureStore,
    job_id: str,
    step: Callable[[Row], Row | None],
    message: bytes | None = None,
    is_failure: bool = False,
) -> Row | None:
    """Save what `step` makes of the row, starting over if someone else saved first.

    Returns the saved row; None if there is no such row, or `step` declined.
    """
    for _ in range(_MOST_CONFLICTS):
        if (row := store.get(job_id)) is None or (changed := step(row)) is None:
            return None
        if store.save(changed, message, is_failure):
            return replace(changed, revision=changed.revision + 1)
    raise RuntimeError(f"The row of job {job_id} keeps changing.")


def record(
    runtime: Runtime, envelope: Envelope, ending: Ending, trusted: bool = False, about: About | None = None
) -> None:
    """Write down how a job ended, and free its unique key and its turn. Repeating this changes nothing.

    `trusted` says that this process has decoded the message. `about` is what a worker has made of it.
    """
    store, header = runtime.need_failures(), envelope.header()
    unique_keys.free(runtime, header)
    reservations.give_back(runtime, header.reservation)
    if (ending.error or header.generation) and tombstones.is_erased(runtime, envelope):
        logger.warning(
            "%s[%s]: it gets no row, since its data was erased", envelope.task_name, envelope.task_id
        )
        tracking.note_end(runtime, envelope, State.DISCARDED)
        turns.leave(runtime, header)
        return
    if ending.error is None:
        events = [*story_of(header), event(ending.status)]
        closed = {"status": ending.status, "send_at": None, "running_since": None}
        if header.generation and not _end_requeue(
            store, header, lambda row: with_events(row, *events, **closed)
        ):
            _note_late_end(store, header, ending)
        turns.finish(runtime, envelope, header)
        return
    error = (
        _naming_the_step(runtime, header, ending.error) if ending.reason == Reason.CRASHED else ending.error
    )
    route = header.home or envelope.route
    stored = replace(envelope, route=route).with_headers(
        header.but(work=None, home=None, notes=(), waited=None, reservation=None)
    )
    message, environment = runtime.codec.dump(stored), runtime.settings.ENVIRONMENT
    try:
        new = replace(_new_row(envelope, header, ending, error, route.queue), environment=environment)
        if task := runtime.task_named(envelope.task_name):
            new = replace(
                new, parameters=parameters_of(task), redact=list(own_secret_names(runtime, task.name))
            )
        if about or trusted or runtime.is_worker or envelope.is_safe_to_open:
            new = new.described(about or describe(runtime, stored, new.error_text, trusted))
        is_news = _save_failure(store, header, new, message, ending)
    except Exception as refusal:
        if is_outage(refusal):
            raise
        # The store has refused the row, and would again. A requeue needs only the message, so leave out the details.
        new = _bare_row(envelope, header, ending, route.queue, refusal)
        is_news = _save_failure(store, header, replace(new, environment=environment), message, ending)
        warn_rarely("Cannot store the details of a job's failure, so its row has only its message", refusal)
    tracking.note_end(runtime, envelope, state_after(ending.status))
    if is_news and ending.status != Status.DISCARDED:
        count_give_up(runtime, new)
    if ending.status == Status.FAILED:
        turns.give_up(runtime, header, new.fingerprint)
    else:
        turns.leave(runtime, header)


def _naming_the_step(runtime: Runtime, header: Header, crash: ErrorText) -> ErrorText:
    """The error for the row of a crash. If that was inside a step that must run only once, it says so."""
    try:
        step = progress.interrupted_step(progress.entries_of(runtime, header))
    except Exception as error:  # the row matters more, and its page shows the step too
        report_failure("Cannot tell in which step a job has crashed", error)
        return crash
    if step is None:
        return crash
    return replace(capture(StepInterrupted.of(step.name)), traceback=crash.traceback or crash.message)


def state_after(status: str) -> State:
    """Of a tracked job whose row has this status."""
    return State(status) if status in (Status.FAILED, Status.DISCARDED) else State.SUCCEEDED


def _save_failure(store: FailureStore, header: Header, new: Row, message: bytes, ending: Ending) -> bool:
    """Save the failure. Returns False if the row has it already, or has been requeued since."""
    is_failure = ending.status != Status.DISCARDED
    if header.generation == 0 and store.save(new, message, is_failure):
        return True

    def again(row: Row) -> Row:
        kept = replace(new, revision=row.revision, history=row.history)
        if ending.status == Status.DISCARDED:  # cancelled: what it had failed with still stands
            kept = replace(
                row, status=new.status, changed_at=new.changed_at, send_at=None, running_since=None
            )
        if kept.terms and any(each["event"] == "edited" for each in row.history):
            kept = replace(kept, terms=(*kept.terms, INCOMPLETE))
        return with_events(kept, *new.history)

    def overrule(row: Row) -> Row | None:
        return again(row) if _awaits_the_real_outcome(row, header) else None

    open_statuses = (Status.REQUEUED, Status.RESOLVED, Status.RECOVERED) if ending.overrules else _AWAITED
    if _end_requeue(store, header, again, message, open_statuses, is_failure):
        return True
    if row := store.get(header.job):
        if not (is_failure and _awaits_the_real_outcome(row, header)):
            _note_late_end(store, header, ending)
        # This is the crash that the row is for.
        elif ending.reason == Reason.CRASHED and new.attempts <= row.attempts:
            change(store, header.job, partial(_with_the_policys_verdict, header, new))
        else:
            return bool(change(store, header.job, overrule, message, is_failure))
        return False
    if not store.save(new, message, is_failure):  # the row was deleted while its job ran
        raise RuntimeError(f"The store refused the row of job {header.job}.")
    return True


def withdraw_crash(runtime: Runtime, header: Header) -> bool:
    """Resolve the row of a job that was taken for crashed or lost, and is not. False if the row has moved on."""

    def step(row: Row) -> Row | None:
        is_wrong = _is_presumed_crashed(row, header)
        return with_events(row, event(NOT_CRASHED), status=Status.RESOLVED) if is_wrong else None

    return change(runtime.need_failures(), header.job, step) is not None


def is_crash_withdrawn(row: Row) -> bool:
    progress = [
        each["event"] for each in row.history if each["event"] in ("gave_up", Status.RESOLVED, NOT_CRASHED)
    ]
    return row.status == Status.RESOLVED and progress[-1:] == [NOT_CRASHED]


def is_crash_outdated(runtime: Runtime, header: Header) -> bool:
    """Whether the job has turned out to be alive, or has been requeued, since its crash was given a row."""
    if (row := runtime.need_failures().get(header.job)) is None:
        return False
    is_alive = row.reason != Reason.CRASHED or row.status == Status.RESOLVED
    return row.generation > header.generation or (is_alive and row.status != Status.REQUEUED)


def _is_presumed_crashed(row: Row, header: Header) -> bool:
    gave_up = [each for each in row.history if each["event"] == "gave_up"][-1:]
    is_current = (row.status, row.generation) == (Status.FAILED, header.generation)
    return is_current and any(each.get("presumed") for each in gave_up)


def _awaits_the_real_outcome(row: Row, header: Header) -> bool:
    """Whether the row has a crash that was only presumed. If the worker was alive, the job may still give up."""
    is_withdrawn = row.generation == header.generation and is_crash_withdrawn(row)
    return is_withdrawn or _is_presumed_crashed(row, header)


def _with_the_policys_verdict(header: Header, new: Row, row: Row) -> Row | None:
    """Add the policy's decision to the row of a presumed crash.

    The process that wrote that row neither ran the task's `recover` nor looked at its chord.
    """
    events = [each for each in new.history[-1:] if each["event"] != "gave_up"]
    if not (_is_presumed_crashed(row, header) and (events or new.holds_chord)):
        return None
    return with_events(row, *events, status=new.status, traceback=new.traceback, holds_chord=new.holds_chord)


def _note_late_end(store: FailureStore, header: Header, ending: Ending) -> None:
    """A job was discarded while an attempt was under way. It stays discarded, and its history has the outcome."""
    error = ending.error
    details = {"error_type": error.type, "message": clean(error.message, 400)} if error else {}
    ended = event(LATE_END, outcome="failed" if error else ending.status, **details)

    def step(row: Row) -> Row | None:
        is_told = row.running_since is None and any(each["event"] == LATE_END for each in row.history[-3:])
        if (row.status, row.generation) != (Status.DISCARDED, header.generation) or is_told:
            return None
        # The chord has not been told of this failure. Setting `send_at` has a message sent that tells it.
        return with_events(
            row, ended, running_since=None, send_at=time.time() if ending.holds_chord else row.send_at
        )

    if header.generation and ending.status != Status.DISCARDED:
        change(store, header.job, step)


def reopen(runtime: Runtime, envelope: Envelope) -> None:
    """For a job that was revoked: free its unique key and, if it was requeued, show it as failed again."""
    header = envelope.header()
    tracking.note_end(runtime, envelope, State.FAILED if header.generation else State.DISCARDED)
    unique_keys.free(runtime, header)
    reservations.give_back(runtime, header.reservation)
    if not header.generation:
        turns.leave(runtime, header)
        if header.saved and not runtime.need_failures().get(header.job):  # a cancelled job has a row
            progress.end_if_any(runtime, header)
    elif runtime.failures:
        reopened = {"status": Status.FAILED, "send_at": None, "running_since": None}
        if row := _end_requeue(
            runtime.failures, header, lambda row: with_events(row, event("revoked"), **reopened)
        ):
            turns.give_up(runtime, header, row.fingerprint)


def _end_requeue(
    store: FailureStore,
    header: Header,
    step: Callable[[Row], Row],
    message: bytes | None = None,
    statuses: tuple[str, ...] = _AWAITED,
    is_failure: bool = False,
) -> Row | None:
    def if_current(row: Row) -> Row | None:
        awaited = row.generation == header.generation and row.status in statuses
        # A row is behind its job after the database is restored from a backup.
        return step(row) if awaited or row.generation < header.generation else None

    return change(store, header.job, if_current, message, is_failure)


def _bare_row(envelope: Envelope, header: Header, ending: Ending, queue: str, refusal: Exception) -> Row:
    """A row with nothing in it that a store could refuse. The refusal's own text may quote what was refused."""
    kind = one_line(ascii(ending.error.type if ending.error else "")[1:-1], _NAME_LIMIT)
    error = ErrorText(kind, f"The details of this failure could not be stored ({type_of(refusal)}).")
    plain = ending.but(recover_error=None, answer="", linked_ids=[])
    return _new_row(envelope, header.but(history=(), notes=header.notes[-1:]), plain, error, queue)


def story_of(header: Header) -> list[dict[str, Any]]:
    """The history entries for what has happened since the job was sent or requeued."""
    waited = header.waited or {}
    attempts = [
        {
            "event": "attempt",
            "at": attempt.failed_at.isoformat(),
            "number": attempt.number,
            "error_type": attempt.error_type,
            "message": attempt.message,
            "wait": attempt.wait,
            **({"waited": waited[attempt.number]} if attempt.number in waited else {}),
        }
        for attempt in header.history
    ]
    return list(heapq.merge(attempts, header.notes, key=lambda each: datetime.fromisoformat(each["at"])))


def _new_row(envelope: Envelope, header: Header, ending: Ending, error: ErrorText, queue: str) -> Row:
    history = story_of(header)
    if ending.reason != Reason.CANCELLED:
        details = {"error_type": error.type, "message": clean(error.message, 400)}
        history.append(event("gave_up", reason=ending.reason, **details, presumed=ending.is_presumed))
    traceback = error.traceback
    if second := ending.recover_error:
        history.append(event("recover_failed", error_type=second.type, message=clean(second.message, 400)))
        parts = (clean(text, TRACEBACK_LIMIT // 2) for text in (traceback, second.traceback))
        traceback = "\nThen recover() raised:\n\n".join(parts)
    elif ending.status == Status.RECOVERED:
        history.append(event(ending.status, message=ending.answer and f"It returned {ending.answer}"))
    task_name = one_line(envelope.task_name, _NAME_LIMIT)
    return Row(
        job_id=header.job,
        generation=header.generation,
        task_id=one_line(envelope.task_id, _NAME_LIMIT),
        task_name=task_name,
        queue=one_line(queue, _NAME_LIMIT),
        status=ending.status,
        reason=ending.reason,
        attempts=min(ending.attempts, 2**31 - 1),
        exception_type=error.type,
        exception_message=error.message,
        traceback=traceback,
        # One wipe or purge loses the jobs of many tasks, and is one incident.
        fingerprint=digest("" if ending.reason == Reason.LOST else task_name, error.cause or error.type),
        failed_at=datetime.now(UTC),
        changed_at=datetime.now(UTC),
        history=history,
        holds_chord=ending.holds_chord,
        linked_ids=ending.linked_ids,
    )
