"""Every change that a job's own progress makes to its row.

Each is conditional on the job's generation, so a stale duplicate cannot undo what happened since.
"""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from celery_retrykit.capture import TRACEBACK_LIMIT, ErrorText, digest, type_of
from celery_retrykit.jobs import unique_keys
from celery_retrykit.jobs.signatures import own_secret_names, parameters_of
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.messages.work import Ending
from celery_retrykit.outages import is_outage
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import FailureStore, Row, Status
from celery_retrykit.text import clean, one_line

EVENT_LIMIT = 200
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
    store: FailureStore, job_id: str, step: Callable[[Row], Row | None], message: bytes | None = None
) -> Row | None:
    """Save what `step` makes of the row, starting over if someone else saved first.

    Returns the saved row; None if there is no such row, or `step` declined.
    """
    for _ in range(_MOST_CONFLICTS):
        if (row := store.get(job_id)) is None or (changed := step(row)) is None:
            return None
        if store.save(changed, message):
            return replace(changed, revision=changed.revision + 1)
    raise RuntimeError(f"The row of job {job_id} keeps changing.")


def record(runtime: Runtime, envelope: Envelope, ending: Ending) -> None:
    """Write down how a job ended, and free its unique key. Repeating this changes nothing."""
    store, header = runtime.need_failures(), envelope.header()
    unique_keys.free(runtime, header)
    if ending.error is None:
        closed = event(ending.status)
        _end_requeue(store, header, lambda row: with_events(row, closed, status=ending.status, send_at=None))
        return

    route = header.home or envelope.route
    message = runtime.codec.dump(
        replace(envelope, route=route).with_headers(header.but(work=None, home=None))
    )
    try:
        new = _new_row(envelope, header, ending, ending.error, route.queue)
        if task := runtime.task_named(envelope.task_name):
            new = replace(
                new, parameters=parameters_of(task), redact=list(own_secret_names(runtime, task.name))
            )
        _save_failure(store, header, new, message, ending)
    except Exception as error:
        if is_outage(error):
            raise
        # Trying again would never help. The message is what a requeue needs, so the details make way.
        bare = _bare_row(envelope, header, ending, route.queue, error)
        _save_failure(store, header, bare, message, ending)
        warn_rarely("Cannot store the details of a job's failure, so its row has only its message", error)


def _save_failure(store: FailureStore, header: Header, new: Row, message: bytes, ending: Ending) -> None:
    if header.generation == 0 and store.save(new, message):
        return

    def again(row: Row) -> Row:
        return with_events(replace(new, revision=row.revision, history=row.history), *new.history)

    open_statuses = (Status.REQUEUED, Status.RESOLVED, Status.RECOVERED) if ending.overrules else _AWAITED
    if _end_requeue(store, header, again, message, open_statuses) or store.get(header.job):
        return
    if not store.save(new, message):  # the row was deleted while its job ran
        raise RuntimeError(f"The store refused the row of job {header.job}.")


def reopen(runtime: Runtime, header: Header, by: str = "") -> None:
    """For a job that was cancelled: free its unique key and, if it was requeued, show it as failed again."""
    unique_keys.free(runtime, header)
    if header.generation and runtime.failures:
        cancelled = event("cancelled", by=by)
        _end_requeue(
            runtime.failures,
            header,
            lambda row: with_events(row, cancelled, status=Status.FAILED, send_at=None),
        )


def _end_requeue(
    store: FailureStore,
    header: Header,
    step: Callable[[Row], Row],
    message: bytes | None = None,
    statuses: tuple[str, ...] = _AWAITED,
) -> Row | None:
    def if_current(row: Row) -> Row | None:
        awaited = row.generation == header.generation and row.status in statuses
        # A row is behind its job after the database is restored from a backup.
        return step(row) if awaited or row.generation < header.generation else None

    return change(store, header.job, if_current, message)


def _bare_row(envelope: Envelope, header: Header, ending: Ending, queue: str, refusal: Exception) -> Row:
    """A row with nothing in it that a store could refuse. The refusal's own text may quote what was refused."""
    kind = one_line(ascii(ending.error.type if ending.error else "")[1:-1], _NAME_LIMIT)
    error = ErrorText(kind, f"The details of this failure could not be stored ({type_of(refusal)}).")
    plain = ending.but(recover_error=None, linked_ids=[])
    return _new_row(envelope, header.but(history=()), plain, error, queue)


def _new_row(envelope: Envelope, header: Header, ending: Ending, error: ErrorText, queue: str) -> Row:
    history: list[dict[str, Any]] = [
        {
            "event": "attempt",
            "at": attempt.failed_at.isoformat(),
            "number": attempt.number,
            "error_type": attempt.error_type,
            "message": attempt.message,
            "wait": attempt.wait,
        }
        for attempt in header.history
    ]
    history.append(
        event("gave_up", reason=ending.reason, error_type=error.type, message=clean(error.message, 400))
    )
    traceback = error.traceback
    if second := ending.recover_error:
        history.append(event("recover_failed", error_type=second.type, message=clean(second.message, 400)))
        parts = (clean(text, TRACEBACK_LIMIT // 2) for text in (traceback, second.traceback))
        traceback = "\nThen recover() raised:\n\n".join(parts)
    elif ending.status != Status.FAILED:
        history.append(event(ending.status))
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
        fingerprint=digest(task_name, error.cause or error.type),
        failed_at=datetime.now(UTC),
        changed_at=datetime.now(UTC),
        history=history,
        holds_chord=ending.holds_chord,
        linked_ids=ending.linked_ids,
    )
