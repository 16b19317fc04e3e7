"""Moving the messages of a queue that nobody reads to one that a worker does."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Any

from celery_retrykit.jobs import rows, tracking
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.messages.header import Header
from celery_retrykit.messages.routes import route_to
from celery_retrykit.messages.sequence import as_next, sequence_of
from celery_retrykit.operations import activity
from celery_retrykit.operations.cancelling import current_record
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.fleet import Fleet
from celery_retrykit.operations.readiness import queues_being_read
from celery_retrykit.operations.requeue.queues import check_queue, warning_about
from celery_retrykit.policy.errors import brief
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row, Status
from celery_retrykit.stores.tracked import STAGES
from celery_retrykit.text import count_of

#: One call goes on for at most this many seconds.
_LONGEST = 20.0


def length_of(runtime: Runtime, queue: str) -> int | None:
    """None if the broker cannot tell."""
    state = runtime.publisher.look_at(queue)
    return state.length if state else None


def move(runtime: Runtime, source: str, target: str, by: str) -> int:
    """Returns how many it moved. Each message is acknowledged only once the other queue has it."""
    read = queues_being_read(runtime)
    fleet = Fleet(runtime, may_ask_workers=True)
    if source in read or any(
        fleet.other_readers(each) for each in fleet.unread_queues([source]) if each.name == source
    ):
        raise RequeueError(f"A worker reads the queue {brief(source)} now, so its jobs stay there.")
    if (checked := check_queue(runtime, target)) is None or checked not in read:
        raise RequeueError(warning_about(runtime, checked) or "Name a queue that a worker reads.")
    moved, deadline = 0, time.monotonic() + _LONGEST
    if length_of(runtime, source) == 0:  # on RabbitMQ it may not exist
        return moved
    try:
        with runtime.broker.connection.clone() as connection:
            channel = connection.default_channel
            while time.monotonic() < deadline and (message := runtime.broker.take(channel, source)):
                _pass_on(runtime, message, checked)
                moved += 1
    finally:
        if moved:
            activity.note(
                runtime, by, "moved", f"{count_of(moved)} from the queue {source}", f"To the queue {checked}"
            )
    return moved


def _pass_on(runtime: Runtime, message: Any, target: str) -> None:
    try:
        content = message.body, message.content_type, message.content_encoding, message.headers or {}
        envelope = Envelope.arrived(*content, message.properties, route_to(target), not message.errors)
        record = current_record(runtime, envelope.task_id)
        # The message of a job that was cancelled keeps its number, by which a worker knows to drop it.
        if (
            record
            and not record.state.has_ended
            and record.version // STAGES == sequence_of(envelope.headers)
        ):
            envelope = as_next(envelope)
        runtime.publisher.publish(envelope, None)
    except BaseException:
        message.requeue()
        raise
    message.ack()
    wait = max((envelope.time_in("eta", runtime.app.timezone) or 0) - time.time(), 0)
    tracking.note_queued(runtime, envelope, wait)
    if (header := envelope.header()).generation:
        _move_its_row(runtime, header, target)


def _move_its_row(runtime: Runtime, header: Header, target: str) -> None:
    def moved(row: Row) -> Row | None:
        is_current = row.generation == header.generation and row.status in (Status.REQUEUED, Status.RESOLVED)
        return replace(row, queue=target) if is_current else None

    store = runtime.need_failures()
    with suppress(UnreadableMessage):  # it has been erased
        stored = replace(runtime.codec.load(store.message(header.job)), route=route_to(target))
        rows.change(store, header.job, moved, runtime.codec.dump(stored))
