"""Requeueing and discarding a row: the one implementation behind the admin, the commands and code.

The row is its own outbox. A requeue changes its status and sets `send_at`; whoever moves `send_at` forward
holds the lease, sends the message and clears it. If that process dies, a dispatcher takes the next lease.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

from kombu.exceptions import EncodeError

from celery_retrykit.capture import ErrorText
from celery_retrykit.jobs import revocations, rows
from celery_retrykit.jobs.arguments import Arguments
from celery_retrykit.jobs.envelope import Envelope, NewerFormat, UnreadableMessage
from celery_retrykit.jobs.header import HEADER, Header, Report, Verdict, tie
from celery_retrykit.jobs.kit import Kit
from celery_retrykit.jobs.publisher import announce
from celery_retrykit.log import error_line, warn_rarely
from celery_retrykit.stores.failures import ROW_FORMAT, Row, Status
from celery_retrykit.text import one_line

_LEASE = 30.0
_RESEND_AFTER = 2.0

#: The statuses that a person can still act on, by naming the row. Bulk actions take only failed rows.
ONE_BY_ONE = (Status.FAILED, Status.RECOVERED, Status.REQUEUED)


class RequeueError(ValueError):
    """A job cannot be requeued as asked. Its row is unchanged."""


@dataclass
class Requeuer:
    """Requeues and discards rows on behalf of one person, and counts what came of it."""

    kit: Kit
    by: str = ""
    #: The paced requeue that the jobs report to.
    batch: str | None = None
    #: Rows whose message the broker has taken.
    sent: int = 0
    #: Why sending stopped. The dispatcher sends the rest.
    trouble: str | None = None

    def requeue(
        self,
        job_id: str,
        generation: int,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        allowed: Sequence[str] = (Status.FAILED,),
    ) -> bool:
        """Requeue the row if it is still at `generation`, with one of the `allowed` statuses."""
        store = self.kit.need_failures()
        events = [rows.event("requeued", by=one_line(self.by, 255), batch=self.batch)]
        message = None
        if (args is not None or kwargs is not None) and (stored := store.get(job_id)):
            message, changed = self._edit(stored, args, kwargs)
            events.insert(0, rows.event("edited", by=one_line(self.by, 255), changed=changed))

        def step(row: Row) -> Row | None:
            if row.generation != generation or row.status not in allowed:
                return None
            _check_format(row)
            changes = {"status": Status.REQUEUED, "generation": generation + 1, "send_at": time.time()}
            return rows.with_events(row, *events, **changes)

        return self._then_send(rows.change(store, job_id, step, message))

    def discard(self, job_id: str, generation: int, allowed: Sequence[str] = (Status.FAILED,)) -> bool:
        def step(row: Row) -> Row | None:
            if row.generation != generation or row.status not in allowed:
                return None
            _check_format(row)
            # A worker has to fail a waiting chord, since only it may open the message.
            on_its_way = row.status == Status.REQUEUED and row.send_at is None
            send_at = time.time() if row.holds_chord and not on_its_way else None
            discarded = rows.event("discarded", by=one_line(self.by, 255))
            return rows.with_events(row, discarded, status=Status.DISCARDED, send_at=send_at)

        return self._then_send(rows.change(self.kit.need_failures(), job_id, step))

    def _then_send(self, row: Row | None) -> bool:
        if row and row.send_at is not None:
            self.kit.need_failures().after_commit(lambda: self._send(row.job_id))
        return row is not None

    def _send(self, job_id: str) -> None:
        if self.trouble is None:  # one wait for a broker that is down is enough
            try:
                send_owed(self.kit, job_id)
                self.sent += 1
            except Exception as error:
                self.trouble = error_line(error)
                warn_rarely("Cannot send a requeued job now; a dispatcher will", error)

    def _edit(
        self, row: Row, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
    ) -> tuple[bytes, list[str]]:
        if isinstance(args, str | bytes | Mapping) or not isinstance(kwargs, Mapping | None):
            raise RequeueError("args must be a list, and kwargs a dict.")
        try:
            envelope = Envelope.from_bytes(self.kit.need_failures().message(row.job_id))
            old, new = (
                Arguments(self.kit, row, e) for e in (envelope, envelope.with_arguments(args, kwargs))
            )
        except (UnreadableMessage, EncodeError) as error:
            raise RequeueError(f"The arguments cannot be changed. {error}") from error
        if misfit := new.misfit():
            raise RequeueError(f"The arguments do not fit {row.task_name}: {misfit}.")
        return new.envelope.to_bytes(), [one_line(name, 100) for name in old.changed_in(new)[:50]]


def _check_format(row: Row) -> None:
    if row.format_version > ROW_FORMAT:
        raise RequeueError(
            f"The row was stored in format {row.format_version}. Upgrade retrykit to change it."
        )


def send_owed(kit: Kit, job_id: str) -> None:
    """Send the message that a row owes the broker, unless someone else holds the lease."""
    store, now = kit.need_failures(), time.time()

    def lease(row: Row) -> Row | None:
        mine = row.send_at is not None and row.send_at <= now and row.format_version <= ROW_FORMAT
        return replace(row, send_at=now + _LEASE) if mine else None

    def settle(*events: dict[str, Any], **changes: Any) -> None:
        def step(row: Row) -> Row | None:
            return rows.with_events(row, *events, **changes) if row.send_at == now + _LEASE else None

        rows.change(store, job_id, step)

    if (row := rows.change(store, job_id, lease)) is None:
        return
    try:
        envelope = _next_message(kit, row)
        _deliver(kit, envelope)
    except NewerFormat:
        raise
    except UnreadableMessage as error:
        status = Status.FAILED if row.status == Status.REQUEUED else row.status
        settle(rows.event("not_sent", message=str(error)), status=status, send_at=None)
        raise
    except Exception:
        settle(send_at=time.time() + _RESEND_AFTER)
        raise
    settle(send_at=None)


def _next_message(kit: Kit, row: Row) -> Envelope:
    store = kit.need_failures()
    envelope = Envelope.from_bytes(store.message(row.job_id))
    verdict = None
    if row.status == Status.DISCARDED:
        verdict = Verdict(report=Report(error=ErrorText(row.exception_type, row.exception_message)))
    elif revocations.revoked(kit, [envelope.task_id]):  # workers would drop it under that id
        state, task_id = envelope.header(), str(uuid4())
        envelope = envelope.with_headers(state.but(task=tie(task_id)), id=task_id)
        envelope = replace(envelope, properties={**envelope.properties, "correlation_id": task_id})
        renamed = rows.event("renamed", old_task_id=row.task_id)
        rows.change(
            store,
            row.job_id,
            lambda row: rows.with_events(row, renamed, task_id=task_id),
            envelope.to_bytes(),
        )
    else:
        _forget_results(kit, envelope, [envelope.task_id, *row.linked_ids])
    old = envelope.header()
    header = Header(
        job=row.job_id, task=old.task, generation=row.generation, state=old.state, verdict=verdict
    )
    header.batch = next((e.get("batch") for e in reversed(row.history) if e["event"] == "requeued"), None)
    return envelope.with_headers(header, retries=0, expires=None, eta=None)


def _forget_results(kit: Kit, envelope: Envelope, task_ids: list[str]) -> None:
    """So that whoever waits for the result waits for the new run."""
    backend = kit.app.tasks.get(envelope.task_name, kit.app).backend
    with suppress(NotImplementedError):
        for task_id in filter(None, task_ids):
            backend.forget(task_id)


def _deliver(kit: Kit, envelope: Envelope) -> None:
    task = kit.app.tasks.get(envelope.task_name)
    if kit.app.conf.task_always_eager and task:
        args, kwargs, embed = envelope.payload()
        options = {"link": embed.get("callbacks"), "link_error": embed.get("errbacks"), "throw": False}
        task.apply(
            args, kwargs, task_id=envelope.task_id, headers={HEADER: envelope.headers[HEADER]}, **options
        )
        return
    announce(envelope.with_headers())  # a copy: the job keeps the headers, and the trace, that it had
    kit.publisher.publish(envelope)
