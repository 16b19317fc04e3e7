"""The patch "unknown-messages": gives a row to a message that no task can take. Celery drops it before any hook."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import Task, signals, states
from celery.app.task import Context
from celery.exceptions import NotRegistered
from celery.worker import loops
from celery.worker.consumer import Consumer, Tasks

from celery_retrykit.capture import ErrorText, capture, digest, rebuild
from celery_retrykit.execution.cover import is_protected
from celery_retrykit.jobs import rows
from celery_retrykit.jobs.feedback import report_to_batch
from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import HEADER, Header
from celery_retrykit.messages.work import CrashToJudge, Ending, MarkReference, ResultToReport
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.sending.submit import submit
from celery_retrykit.stores.failures import RowFilter, Status
from celery_retrykit.stores.waits import Wait, WaitKind
from celery_retrykit.text import one_line
from celery_retrykit.tracking import stand_ins
from celery_retrykit.waiting.parking import first_that_works, park
from celery_retrykit.worker.host import Worker, is_stopping
from celery_retrykit.worker.pending_writes import PendingWrite, PendingWrites
from celery_retrykit.worker.probing import uses
from celery_retrykit.worker.receiving.deliveries import envelope_of

_COME_BACK_AFTER = 5.0


def probe() -> None:
    handlers = ("on_unknown_task", "on_unknown_message", "on_invalid_task", "on_decode_error")
    uses(Consumer, "create_task_handler", *handlers)
    uses(Tasks, "start", "on_decode_error")
    for loop in ("asynloop", "synloop"):
        uses(loops, loop, "create_task_handler")


def install(worker: Worker) -> None:
    UnknownMessages(worker.runtime, worker.consumer, worker.writes).install()


class UnknownMessages:
    """Celery's own handlers are not called as well, because their log lines show the whole body."""

    def __init__(self, runtime: Runtime, consumer: Any, writes: PendingWrites) -> None:
        self.runtime, self.consumer, self.writes = runtime, consumer, writes

    def install(self) -> None:
        consumer = self.consumer
        consumer.on_unknown_task = lambda _body, message, error: self._unknown(message, error)
        consumer.on_invalid_task = lambda _body, message, error: self._undecodable(message, error)
        consumer.on_decode_error = partial(self._undecodable, rejects=False)
        consumer.on_unknown_message = lambda _body, message: self._undecodable(
            message, ValueError("It names no task.")
        )
        consumer.create_task_handler = partial(self._guard, consumer.create_task_handler)
        signals.task_postrun.connect(_end_plain_requeue)

    def _guard(self, create: Callable[[], Callable[[Any], Any]]) -> Callable[[Any], Any]:
        """A message of the wrong shape raises past Celery's handlers, and would stop every worker in turn."""
        handle = create()

        def guarded(message: Any) -> Any:
            try:
                return handle(message)
            except Exception as error:
                if (
                    message.acknowledged
                    or is_stopping()
                    or isinstance(error, self.consumer.connection_errors)
                ):
                    raise
                return self._undecodable(message, error)

        return guarded

    def _unknown(self, message: Any, error: Exception) -> None:
        envelope = self._envelope(message)
        name, task_id, work = envelope.task_name, envelope.task_id, envelope.header().work
        if isinstance(work, ResultToReport) and not work.ending and name in self.runtime.app.tasks:
            logger.warning(
                "%s[%s]: has ended, but is not protected here, so its result is not stored",
                name,
                task_id,
            )
            self._settle(message.ack_log_error)
            return
        if isinstance(work, CrashToJudge):
            self._crashed_elsewhere(message, envelope, work)
            return
        text = f"No task named {one_line(name, 255)!r} is registered in this worker."
        failure = ErrorText("celery.exceptions.NotRegistered", text, cause=digest(Reason.UNKNOWN_TASK))

        def announce() -> None:
            signals.task_unknown.send(self.consumer, message=message, exc=error, name=name, id=task_id)
            if self.consumer.event_dispatcher:
                self.consumer.event_dispatcher.send(
                    "task-failed", uuid=task_id, exception=f"NotRegistered({name!r})"
                )
            if task_id:
                self.runtime.app.backend.mark_as_failure(
                    task_id, NotRegistered(name), request=_reply_to(envelope)
                )

        self._keep(message, envelope, Reason.UNKNOWN_TASK, failure, announce)

    def _crashed_elsewhere(self, message: Any, envelope: Envelope, work: CrashToJudge) -> None:
        """This worker does not protect the task, so it reports the crash as Celery reports that of a child."""
        runtime, acknowledge = self.runtime, partial(self._settle, message.ack_log_error)

        def pass_on(reference: MarkReference) -> None:
            if again := stand_ins.write_mark(runtime, envelope, reference):
                submit(runtime, again)

        def announce() -> None:
            if not (work.has_row and rows.is_crash_outdated(runtime, envelope.header())):
                request = Context(envelope.headers | envelope.properties | envelope.payload()[2])
                error = rebuild(work.crash.type, work.crash.message)
                runtime.app.backend.mark_as_failure(envelope.task_id, error, request=request)

        if work.reference:
            self.writes.run(PendingWrite(partial(pass_on, work.reference), acknowledge, message))
        else:
            self._keep(message, envelope, Reason.CRASHED, work.crash, announce, False, work.has_row)

    def _settle(self, end: Callable[..., object]) -> None:
        self.consumer.call_soon(end, logger, self.consumer.connection_errors)

    def _undecodable(self, message: Any, error: Exception, rejects: bool = True) -> None:
        announce = partial(signals.task_rejected.send, self.consumer, message=message, exc=error)
        self._keep(message, self._envelope(message), Reason.UNDECODABLE, capture(error), announce, rejects)

    def _envelope(self, message: Any) -> Envelope:
        headers = dict(message.headers) if isinstance(message.headers, dict) else {}
        if "task" not in headers:
            with suppress(Exception):  # Celery's message protocol 1 has these in the body
                headers |= {key: message.payload[key] for key in ("task", "id")}
        envelope = envelope_of(self.runtime, message, headers)
        return envelope.with_headers(envelope.header())

    def _keep(
        self,
        message: Any,
        envelope: Envelope,
        reason: Reason,
        error: ErrorText,
        announce: Callable[[], object],
        rejects: bool = True,
        has_row: bool = False,
    ) -> None:
        """Where Celery `rejects` the message, so does this, and a queue's own dead-lettering goes on working."""
        work = envelope.header().work
        ending = (work and work.ending) or Ending(status=Status.FAILED, reason=reason, error=error)

        def record() -> None:
            nonlocal has_row
            if not (has_row or self._has_come_round_again(message, envelope)):
                rows.record(self.runtime, envelope, ending)
            has_row = True
            report_to_batch(self.runtime, envelope.header().batch, rebuild(error.type, error.message))
            job = one_line(f"{envelope.task_name}[{envelope.task_id}]", 600)
            logger.error("%s: giving up (%s): %s", job, reason, one_line(error.message, 300))
            try:
                announce()
            except Exception as problem:
                warn_rarely("Cannot report a message that no task can take", problem)

        # Parked while the row cannot be written, the message does not take up the worker's prefetch.
        later = Wait(time.time() + _COME_BACK_AFTER, WaitKind.OUTAGE)
        ways: list[Callable[[], None]] = [
            record,
            *(partial(park, self.runtime, s, envelope, later) for s in self.runtime.parking),
        ]

        def settle() -> None:
            # A parked copy comes back, and is rejected then.
            self._settle(message.reject_log_error if rejects and has_row else message.ack_log_error)

        self.writes.run(PendingWrite(partial(first_that_works, ways), settle, message))

    def _has_come_round_again(self, message: Any, envelope: Envelope) -> bool:
        """A dead-letter exchange may lead back to this queue, and one row is enough."""
        if not (isinstance(message.headers, dict) and message.headers.get("x-death") and envelope.task_id):
            return False
        failed = RowFilter(ids=(one_line(envelope.task_id, 255),), statuses=(Status.FAILED,))
        return any(self.runtime.need_failures().find(failed))


def _reply_to(envelope: Envelope) -> Any:
    return Context(envelope.properties, id=envelope.task_id, task=envelope.task_name)


def _end_plain_requeue(sender: Task, state: str | None = None, retval: Any = None, **_: Any) -> None:
    """End the row of such a message, once it is requeued and turns out to be for an ordinary task."""
    request = sender.request
    if is_protected(sender) or not request.get(HEADER) or state == states.RETRY:
        return
    runtime = get_runtime(sender.app).detached
    header = Header.read(request.get(HEADER), request.id)
    if not header.generation or runtime.failures is None or runtime.failures.get(header.job) is None:
        return
    report_to_batch(runtime, header.batch, retval if state == states.FAILURE else None)
    envelope = runtime.codec.load(runtime.failures.message(header.job)).with_headers(header)
    ending = Ending(status=Status.RESOLVED)
    if state == states.FAILURE:
        ending = Ending(status=Status.FAILED, reason=Reason.NOT_RETRYABLE, error=capture(retval), attempts=1)
    rows.record(runtime, envelope, ending)
