"""Sending a requeued job. Its row keeps the message until the broker has it, and so is its own outbox.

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
from celery_retrykit.messages.brokers.base import BrokerUnavailable, Unroutable
from celery_retrykit.messages.envelope import Envelope, NewerFormat, UnreadableMessage
from celery_retrykit.messages.publisher import announce
from celery_retrykit.messages.sequence import as_next, untracked
from celery_retrykit.messages.work import Report, ResultToReport
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.message import Fallback, OutgoingMessage
from celery_retrykit.sending.submit import submit
from celery_retrykit.stores.failures import ROW_FORMAT, Row, Status
from celery_retrykit.stores.tracked import record_key

_LEASE = 30.0
_RESEND_AFTER = 2.0
_BATCH = 100
_POLL = 1.0


def publish(runtime: Runtime, envelope: Envelope) -> None:
    published = announce(envelope.with_headers())  # a copy: the job keeps its own headers and trace
    submit(runtime, OutgoingMessage(envelope, 0, when_kept=published, fallback=Fallback.ROW))


def send_requeued(
    runtime: Runtime, job_id: str, deliver: Callable[[Runtime, Envelope], None] = publish
) -> None:
    """Send a row's unsent message, unless someone else holds the lease."""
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
        if runtime.tracks_jobs and runtime.database:  # or the job would be listed under both ids
            runtime.database.tracked_search.erase([record_key(row.task_id, runtime.scope.environment)])
    else:
        _forget_results(runtime, envelope, [envelope.task_id, *row.linked_ids])
    last: dict[str, Any] = next(
        (event for event in reversed(row.history) if event["event"] == "requeued"), {}
    )
    batch = None if last.get("unwatched") else last.get("batch")
    header = envelope.header().requeued(
        job=row.job_id, generation=row.generation, work=work, batch=None if work else batch
    )
    if work is None:
        unique_keys.take_again(runtime, header, envelope.task_id)
    envelope = envelope.with_headers(header, retries=0, expires=None, eta=None)
    return untracked(envelope) if work else as_next(envelope)


def _forget_results(runtime: Runtime, envelope: Envelope, task_ids: list[str]) -> None:
    """So that whoever waits for the result waits for the new run."""
    backend = (runtime.task_named(envelope.task_name) or runtime.app).backend
    with suppress(NotImplementedError):
        for task_id in filter(None, task_ids):
            backend.forget(task_id)


def send_unsent_requeues(runtime: Runtime) -> float:
    """Those whose own publish did not happen."""
    sent = 0
    for job_id in runtime.need_failures().unsent(time.time(), _BATCH):
        try:
            send_requeued(runtime, job_id)
            sent += 1
        except Exception as error:  # one job's trouble must not hold up the others
            report_failure("Cannot send a requeued job; it will be tried again", error)
            runtime.left_a_job_at = time.monotonic()
            if isinstance(error, BrokerUnavailable):
                break
    return 0 if sent == _BATCH else _POLL
