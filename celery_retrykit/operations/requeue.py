"""Requeueing and discarding a row: the one implementation behind the admin, the commands and code."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kombu.exceptions import EncodeError

from celery_retrykit.jobs import rows
from celery_retrykit.jobs.owed import publish, send_owed
from celery_retrykit.log import error_line, warn_rarely
from celery_retrykit.messages.brokers.base import Unroutable
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.messages.routes import route_to
from celery_retrykit.operations.arguments import Arguments
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.queues import check_queue
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import ROW_FORMAT, Row, Status
from celery_retrykit.task.eager import replay
from celery_retrykit.text import one_line

#: The statuses that a person can still act on, by naming the row. Bulk actions take only failed rows.
ONE_BY_ONE = (Status.FAILED, Status.RECOVERED, Status.REQUEUED)


@dataclass
class Requeuer:
    """Requeues and discards rows on behalf of one person, and counts what came of it."""

    runtime: Runtime
    by: str = ""
    #: The paced requeue that the jobs report to.
    batch: str | None = None
    #: Where requeued jobs go, in place of their own queues.
    queue: str | None = None
    #: Rows whose message the broker has taken.
    sent: int = 0
    #: Why sending stopped. The dispatcher sends the rest.
    trouble: str | None = None
    #: For each row that is failed again because it has no queue to go to, why.
    unroutable: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.queue = check_queue(self.runtime, self.queue)

    def requeue(
        self,
        job_id: str,
        generation: int,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        allowed: Sequence[str] = (Status.FAILED,),
    ) -> bool:
        """Requeue the row if it is still at `generation`, with one of the `allowed` statuses."""
        store = self.runtime.need_failures()
        events = [rows.event("requeued", by=one_line(self.by, 255), batch=self.batch, queue=self.queue)]
        message = None
        if (args is not None or kwargs is not None) and (stored := store.get(job_id)):
            message, changed = self._edit(stored, args, kwargs)
            events.insert(0, rows.event("edited", by=one_line(self.by, 255), changed=changed))
        if self.queue and (message or store.get(job_id)):
            message = self._moved(message or store.message(job_id), self.queue)

        def step(row: Row) -> Row | None:
            if row.generation != generation or row.status not in allowed:
                return None
            _check_format(row)
            changes = {"status": Status.REQUEUED, "generation": generation + 1, "send_at": time.time()}
            return rows.with_events(row, *events, **changes, queue=self.queue or row.queue)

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

        return self._then_send(rows.change(self.runtime.need_failures(), job_id, step))

    def _then_send(self, row: Row | None) -> bool:
        if row and row.send_at is not None:
            self.runtime.need_failures().after_commit(lambda: self._send(row.job_id))
        return row is not None

    def _send(self, job_id: str) -> None:
        if self.trouble is None:  # one wait for a broker that is down is enough
            try:
                send_owed(
                    self.runtime, job_id, _run_here if self.runtime.app.conf.task_always_eager else publish
                )
                self.sent += 1
            except Unroutable as error:
                self.unroutable.append(str(error))
            except Exception as error:
                self.trouble = error_line(error)
                warn_rarely("Cannot send a requeued job now; a dispatcher will", error)

    def _moved(self, message: bytes, queue: str) -> bytes:
        try:
            return self.runtime.codec.dump(replace(self.runtime.codec.load(message), route=route_to(queue)))
        except UnreadableMessage as error:
            raise RequeueError(f"The queue cannot be changed. {error}") from error

    def _edit(
        self, row: Row, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
    ) -> tuple[bytes, list[str]]:
        if isinstance(args, str | bytes | Mapping) or not isinstance(kwargs, Mapping | None):
            raise RequeueError("args must be a list, and kwargs a dict.")
        try:
            envelope = self.runtime.codec.load(self.runtime.need_failures().message(row.job_id))
            old, new = (
                Arguments(self.runtime, row, e) for e in (envelope, envelope.with_arguments(args, kwargs))
            )
        except (UnreadableMessage, EncodeError) as error:
            raise RequeueError(f"The arguments cannot be changed. {error}") from error
        if misfit := new.misfit():
            raise RequeueError(f"The arguments do not fit {row.task_name}: {misfit}.")
        changed, edited = [one_line(name, 100) for name in old.changed_in(new)[:50]], new.envelope
        if changed and (header := edited.header()).unique:  # its key stood for the old arguments
            edited = edited.with_headers(header.but(unique=None))
        return self.runtime.codec.dump(edited), changed


def _check_format(row: Row) -> None:
    if row.format_version > ROW_FORMAT:
        raise RequeueError(
            f"The row was stored in format {row.format_version}. Upgrade retrykit to change it."
        )


def _run_here(runtime: Runtime, envelope: Envelope) -> None:
    if task := runtime.task_named(envelope.task_name):
        envelope.payload()  # refuses a pickle, which only a worker may open
        replay(runtime, task, envelope)
    else:
        publish(runtime, envelope)
