"""Sending the message that a row owes the broker. The row is its own outbox.

A requeue changes the row's status and sets `send_at`. Whoever moves `send_at` forward holds the lease, sends the
message and clears it. If that process dies, a dispatcher takes the next lease.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any
from uuid import uuid4

from celery_retrykit.capture import ErrorText
from celery_retrykit.jobs import revocations, rows, unique_keys
from celery_retrykit.messages.brokers.base import Unroutable
from celery_retrykit.messages.envelope import Envelope, NewerFormat, UnreadableMessage
from celery_retrykit.messages.publisher import announce
from celery_retrykit.messages.work import Report, ResultToReport
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import ROW_FORMAT, Row, Status

_LEASE = 30.0
_RESEND_AFTER = 2.0


def publish(runtime: Runtime, envelope: Envelope) -> None:
    published = announce(
        envelope.with_headers()
    )  # a copy: the job keeps the headers, and the trace, that it had
    runtime.publisher.publish(envelope)
    published()


def send_owed(runtime: Runtime, job_id: str, deliver: Callable[[Runtime, Envelope], None] = publish) -> None:
    """Send the message that a row owes the broker, unless someone else holds the lease."""
    store, now = runtime.need_failures(), time.time()

    def lease(row: Row) -> Row | None:
        mine = row.send_at is not None and row.send_at <= now and row.format_version <= ROW_FORMAT
        return (
            replace(row, send_at=now + _LEASE)
            if mine and not runtime.scope.is_foreign(row.environment)
            else None
        )

    def settle(*events: dict[str, Any], **changes: Any) -> None:
        def step(row: Row) -> Row | None:
            return rows.with_events(row, *events, **changes) if row.send_at == now + _LEASE else None

        rows.change(store, job_id, step)

    if (row := rows.change(store, job_id, lease)) is None:
        return
    try:
        envelope = _next_message(runtime, row)
        deliver(runtime, envelope)
    except NewerFormat:  # another process can open it
        settle(send_at=time.time() + _RESEND_AFTER)
        raise
    except (UnreadableMessage, Unroutable) as error:
        status = Status.FAILED if row.status == Status.REQUEUED else row.status
        settle(rows.event("not_sent", message=str(error)), status=status, send_at=None)
        if isinstance(error, Unroutable):
            unique_keys.free(runtime, envelope.header())
        raise
    except Exception:
        settle(send_at=time.time() + _RESEND_AFTER)
        raise
    settle(send_at=None)


def _next_message(runtime: Runtime, row: Row) -> Envelope:
    store = runtime.need_failures()
    envelope = runtime.codec.load(store.message(row.job_id))
    work = None
    if row.status == Status.DISCARDED:
        work = ResultToReport(report=Report(error=ErrorText(row.exception_type, row.exception_message)))
    elif revocations.revoked(runtime, [envelope.task_id]):  # workers would drop it under that id
        envelope = envelope.renamed(task_id := str(uuid4()))
        renamed = rows.event("renamed", old_task_id=row.task_id)
        rows.change(
            store,
            row.job_id,
            lambda row: rows.with_events(row, renamed, task_id=task_id),
            runtime.codec.dump(envelope),
        )
    else:
        _forget_results(runtime, envelope, [envelope.task_id, *row.linked_ids])
    last: dict[str, Any] = next(
        (event for event in reversed(row.history) if event["event"] == "requeued"), {}
    )
    batch = None if last.get("unwatched") else last.get("batch")
    header = envelope.header().afresh(
        job=row.job_id, generation=row.generation, work=work, batch=None if work else batch
    )
    if work is None:
        unique_keys.take_again(runtime, header, envelope.task_id)
    return envelope.with_headers(header, retries=0, expires=None, eta=None)


def _forget_results(runtime: Runtime, envelope: Envelope, task_ids: list[str]) -> None:
    """So that whoever waits for the result waits for the new run."""
    backend = (runtime.task_named(envelope.task_name) or runtime.app).backend
    with suppress(NotImplementedError):
        for task_id in filter(None, task_ids):
            backend.forget(task_id)
