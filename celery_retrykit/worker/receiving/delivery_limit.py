"""A quorum queue drops a message that has been given back too often, and tells nobody. Its job gets a row here.

The last delivery is not run. It is exchanged for a marked copy, which the queue counts from zero, and the copy runs
in its place. If the copy comes back too, for whatever reason, the original would have been dropped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery_retrykit.execution.cover import is_protected
from celery_retrykit.log import logger
from celery_retrykit.messages.brokers.rabbitmq import RabbitMQ
from celery_retrykit.messages.envelope import WORK_PREFIX
from celery_retrykit.policy.decision import Reason
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.sending.submit import submit
from celery_retrykit.waiting import refusals
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.pending_writes import PendingWrite
from celery_retrykit.worker.receiving.deliveries import envelope_of

#: The header that marks the copy. Its value is the number of deliveries that the job has had, with this one.
_LAST = "x-retrykit-last-delivery"


class DeliveryLimitReached(Exception):
    """The queue would have dropped the job's message."""


def watch(worker: Worker, channel: Any) -> None:
    """Look at each message that the consumer's channel delivers, before Celery does."""
    if not isinstance(broker := worker.runtime.broker, RabbitMQ):
        return
    broker.note_server(channel)
    consume = channel.basic_consume

    def basic_consume(queue: str, *args: Any, callback: Callable[[Any], Any], **options: Any) -> Any:
        def deliver(raw: Any) -> Any:
            return None if _takes_over(worker, channel, queue, raw) else callback(raw)

        return consume(queue, *args, callback=deliver, **options)

    channel.basic_consume = basic_consume


def _takes_over(worker: Worker, channel: Any, queue: str, raw: Any) -> bool:
    runtime, headers = worker.runtime, raw.headers or {}
    deliveries = headers.pop(_LAST, None)  # a retry must not inherit it
    returns = headers.get("x-delivery-count") if raw.delivery_info.get("redelivered") else None
    if not (isinstance(returns, int) and returns > 0):
        if deliveries:
            raw.delivery_info["redelivered"] = True  # as the message that it stands for was
        return False
    limit = runtime.broker.delivery_limit(queue)
    task = runtime.task_named(str(headers.get("task")).removeprefix(WORK_PREFIX))
    is_at_the_limit = deliveries or (limit is not None and returns >= limit)
    if not (is_at_the_limit and task and is_protected(task) and runtime.failures):
        return False
    message = channel.message_to_python(raw)
    envelope = envelope_of(runtime, message, headers)
    if deliveries:
        error = DeliveryLimitReached(
            f"The queue {queue!r} has delivered it {deliveries} times, which is its limit."
        )
        write = partial(
            refusals.give_up, runtime, envelope.with_headers(envelope.header()), error, Reason.EXHAUSTED
        )
        settle = message.reject_log_error  # the queue's own dead-lettering goes on working
    else:
        due = envelope.time_in("eta", runtime.app.timezone) or 0
        copy = OutgoingMessage(envelope.with_headers(None, **{_LAST: returns + 1}), due)
        write, settle = partial(submit, runtime, copy), message.ack_log_error
    then = partial(worker.consumer.call_soon, settle, logger, worker.consumer.connection_errors)
    # If the channel closes first, the queue drops a last delivery, so its copy is needed even then.
    worker.writes.run(PendingWrite(write, then, message, comes_back=bool(deliveries)))
    return True
