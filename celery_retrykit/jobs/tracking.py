"""Saying where a tracked job is. Each of these does nothing for a message that is not tracked, and none does I/O."""

import time
from contextvars import ContextVar
from typing import Any

from celery_retrykit.jobs.update_buffer import UpdateBuffer
from celery_retrykit.jobs.updates import Event, Update
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.sequence import sequence_of
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.tracked import State
from celery_retrykit.stores.waits import Wait, WaitKind

#: During a run on a worker: the job's message, and its updates, which go to the main process with the run's answer.
own_updates: ContextVar[tuple[Envelope, list[Update]] | None] = ContextVar(
    "retrykit_own_updates", default=None
)


def buffer_of(runtime: Runtime) -> UpdateBuffer | None:
    """None where nothing is tracked. A runtime and its detached twin share one."""
    origin = runtime.origin
    if origin.update_buffer is None and origin.tracks_jobs and origin.database:
        origin.update_buffer = UpdateBuffer(origin, origin.database.tracked)
    buffer: UpdateBuffer | None = origin.update_buffer
    return buffer


def note_queued(
    runtime: Runtime, envelope: Envelope, wait: float | None = 0.0, is_first: bool = False
) -> None:
    """The broker has taken the message. With None for `wait`, this process has made it, and it has its own ETA.

    Whoever sends a job's first message makes its summary.
    """
    if update := update_for(envelope, State.QUEUED, is_trusted=wait is None):
        update.due = envelope.time_in("eta", runtime.app.timezone) if wait is None else None
        if wait:
            update.due = time.time() + wait
        if is_first:
            update.to_describe, update.story = envelope, [Event(time.time(), "sent")]
        _add(runtime, update)


def note_parked(
    runtime: Runtime, envelope: Envelope, wait: Wait, key: str, has_summary: bool = False
) -> None:
    if update := update_for(envelope, State.HELD if wait.kind.is_hold else State.WAITING):
        update.wait, update.due, update.parking_key = wait, wait.due, key
        update.to_describe = None if has_summary or is_own(envelope) else envelope
        if wait.kind not in (WaitKind.RETRY, WaitKind.SNOOZE):  # the run has told of those
            update.story.append(Event(time.time(), wait.kind))
        _add(runtime, update)


def note_end(runtime: Runtime, envelope: Envelope, state: State) -> None:
    if update := update_for(envelope, state):
        update.story.append(Event(time.time(), state))
        _add(runtime, update)


def note_event(runtime: Runtime, envelope: Envelope, what: str, detail: str = "") -> None:
    """Add a line to the story. The job's next update, which must follow, says where it is."""
    if update := update_for(envelope, State.WAITING):
        update.sequence, update.envelope = 0, None
        update.story.append(Event(time.time(), what, detail, envelope.attempt))
        _add(runtime, update)


def update_for(envelope: Envelope, state: State, **fields: Any) -> Update | None:
    if not (sequence := sequence_of(envelope.headers)):
        return None
    kept = None if state.has_ended else envelope
    return Update(envelope.task_id, envelope.task_name, sequence, state, envelope.route.queue, kept, **fields)


def is_own(envelope: Envelope) -> bool:
    """Whether the message is of the job that is running here."""
    return (own := own_updates.get()) is not None and own[0].task_id == envelope.task_id


def _add(runtime: Runtime, update: Update) -> None:
    if (own := own_updates.get()) and own[0].task_id == update.task_id:
        if update.envelope and update.envelope.body != own[0].body:  # `self.retry()` can change the arguments
            update.to_describe, update.is_trusted = update.envelope, True
        own[1].append(update)
    elif buffer := buffer_of(runtime):
        buffer.add([update])
