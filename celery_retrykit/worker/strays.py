"""Messages that no task can take. Celery drops them before any hook runs, so its handlers are wrapped."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import Task, signals, states
from celery.app.task import Context
from celery.exceptions import NotRegistered

from celery_retrykit.capture import ErrorText, capture, digest, rebuild
from celery_retrykit.jobs import rows
from celery_retrykit.jobs.envelope import Envelope
from celery_retrykit.jobs.feedback import report_first_attempt
from celery_retrykit.jobs.header import HEADER, Ending
from celery_retrykit.jobs.kit import Kit, get_kit
from celery_retrykit.jobs.sending import Outgoing, first_that_works, park
from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.policy.decision import Reason
from celery_retrykit.stores.failures import Status
from celery_retrykit.task.base import RetryTask
from celery_retrykit.text import one_line
from celery_retrykit.worker.courier import Courier, Errand
from celery_retrykit.worker.request import envelope_of

_COME_BACK_AFTER = 5.0


class Strays:
    """Gives each such message a row. It replaces Celery's handlers, whose log lines show the whole body."""

    def __init__(self, kit: Kit, consumer: Any, courier: Courier) -> None:
        self.kit, self.consumer, self.courier = kit, consumer, courier

    def install(self) -> None:
        consumer = self.consumer
        consumer.on_unknown_task = lambda _body, message, error: self._unknown(message, error)
        consumer.on_invalid_task = lambda _body, message, error: self._undecodable(message, error)
        consumer.on_decode_error = self._undecodable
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
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                if message.acknowledged:
                    raise
                return self._undecodable(message, error)

        return guarded

    def _unknown(self, message: Any, error: Exception) -> None:
        envelope = self._envelope(message)
        name, task_id = envelope.task_name, envelope.task_id
        text = f"No task named {one_line(name, 255)!r} is registered in this worker."
        failure = ErrorText("celery.exceptions.NotRegistered", text, cause=digest(Reason.UNKNOWN_TASK))

        def announce() -> None:
            signals.task_unknown.send(self.consumer, message=message, exc=error, name=name, id=task_id)
            if self.consumer.event_dispatcher:
                self.consumer.event_dispatcher.send(
                    "task-failed", uuid=task_id, exception=f"NotRegistered({name!r})"
                )
            if task_id:
                self.kit.app.backend.mark_as_failure(
                    task_id, NotRegistered(name), request=_reply_to(envelope)
                )

        self._keep(message, envelope, Reason.UNKNOWN_TASK, failure, announce)

    def _undecodable(self, message: Any, error: Exception) -> None:
        announce = partial(signals.task_rejected.send, self.consumer, message=message, exc=error)
        self._keep(message, self._envelope(message), Reason.UNDECODABLE, capture(error), announce)

    def _envelope(self, message: Any) -> Envelope:
        headers = dict(message.headers) if isinstance(message.headers, dict) else {}
        if "task" not in headers:
            with suppress(Exception):  # Celery's message protocol 1 has these in the body
                headers |= {key: message.payload[key] for key in ("task", "id")}
        envelope = envelope_of(self.kit.app, message, headers)
        return envelope.with_headers(envelope.header())

    def _keep(
        self,
        message: Any,
        envelope: Envelope,
        reason: Reason,
        error: ErrorText,
        announce: Callable[[], object],
    ) -> None:
        verdict = envelope.header().verdict
        ending = (verdict and verdict.ending) or Ending(status=Status.FAILED, reason=reason, error=error)

        def record() -> None:
            rows.record(self.kit, envelope, ending)
            report_first_attempt(self.kit, envelope.header(), rebuild(error.type, error.message))
            job = one_line(f"{envelope.task_name}[{envelope.task_id}]", 600)
            logger.error("%s: giving up (%s): %s", job, reason, one_line(error.message, 300))
            try:
                announce()
            except Exception as problem:
                warn_rarely("Cannot report a message that no task can take", problem)

        # Parked while the row cannot be written, the message does not take up the worker's prefetch.
        later = Outgoing(envelope, time.time() + _COME_BACK_AFTER, "outage")
        ways: list[Callable[[], None]] = [
            record,
            *(partial(park, self.kit, s, later) for s in self.kit.parking),
        ]
        acknowledge = partial(
            self.consumer.call_soon, message.ack_log_error, logger, self.consumer.connection_errors
        )
        self.courier.run(Errand(partial(first_that_works, ways), acknowledge, message))


def _reply_to(envelope: Envelope) -> Any:
    return Context(envelope.properties, id=envelope.task_id, task=envelope.task_name)


def _end_plain_requeue(sender: Task, state: str | None = None, retval: Any = None, **_: Any) -> None:
    """End the row of a stray that was requeued and turned out to be an ordinary task."""
    request = sender.request
    if isinstance(sender, RetryTask) or not request.get(HEADER) or state == states.RETRY:
        return
    kit = get_kit(sender.app)
    envelope = Envelope.arrived(
        kit.app, b"", None, None, {"id": request.id, HEADER: request.get(HEADER)}, {}, {}
    )
    header = envelope.header()
    if not header.generation or kit.failures is None or kit.failures.get(header.job) is None:
        return
    report_first_attempt(kit, header, retval if state == states.FAILURE else None)
    ending = Ending(status=Status.RESOLVED)
    if state == states.FAILURE:
        envelope = Envelope.from_bytes(kit.failures.message(header.job)).with_headers(header)
        ending = Ending(status=Status.FAILED, reason=Reason.NOT_RETRYABLE, error=capture(retval), attempts=1)
    rows.record(kit, envelope, ending)
