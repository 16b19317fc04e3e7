"""The patch "sqs-visibility": a live worker's messages stay hidden, and one that comes again says that it does."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from celery.worker import state
from kombu.transport import virtual

from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.brokers.sqs import LONGEST_HIDDEN, is_denial
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.prefork.running_jobs import running_requests
from celery_retrykit.worker.probing import has, uses

_HIDDEN = "retrykit_hidden"
#: SQS takes no more in one request.
_BATCH = 10
#: In place of the queue's visibility timeout, if this worker may not read that. It is the default of SQS.
_ASSUMED = 30
#: A queue's timeout can be lowered at any moment, so it is not relied on. A message that is held for this long is
#: hidden for a time that this worker names.
_FIRST_RENEWAL = 0.25
#: The shortest time that it names, and the seconds after which it reads a queue's timeout again.
_SHORTEST, _READ_AGAIN = 3, 60.0


@dataclass
class _Hidden:
    queue: str
    url: str
    receipt: str
    received: float
    renew_at: float


def probe() -> None:
    from kombu.transport import SQS

    uses(virtual.QoS, "__init__", "_delivered", "_dirty")
    uses(SQS.Channel, "basic_ack", "sqs_message", "sqs_queue", "ReceiptHandle")
    has(SQS.Channel, "sqs", "canonical_queue_name")
    has(state, "active_requests")


def install(worker: Worker) -> None:
    keeper = worker.hidden_messages = _Keeper(worker)
    worker.on_connect.append(keeper.adopt)


class _Keeper:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.consuming: Any = None
        #: By queue: its timeout, and when that was read.
        self._timeouts: dict[str, tuple[int, float]] = {}
        #: With short timeouts, unlike the consumer's.
        self.connection = worker.runtime.broker.connection.clone()

    def adopt(self, channel: Any) -> None:
        self.consuming, consume = channel, channel.basic_consume

        def basic_consume(queue: str, *args: Any, callback: Callable[[Any], Any], **options: Any) -> Any:
            name = channel.canonical_queue_name(queue)
            return consume(queue, *args, callback=partial(_deliver, callback, name), **options)

        channel.basic_consume = basic_consume

    def renew(self) -> None:
        """A duty."""
        now, due = time.monotonic(), dict[tuple[str, str], list[_Hidden]]()
        for hidden in self._held():
            if now >= hidden.renew_at:
                due.setdefault((hidden.queue, hidden.url), []).append(hidden)
        for (queue, url), messages in due.items():
            try:
                for start in range(0, len(messages), _BATCH):
                    self._renew(queue, url, messages[start : start + _BATCH])
            except Exception as error:  # the other queues may be well
                warn_rarely(
                    f"Cannot keep the messages of {queue!r} hidden, so their jobs may run twice", error
                )

    def _held(self) -> list[_Hidden]:
        """Those of the channel, and those whose jobs go on from a channel that has died."""
        qos = self.consuming.qos
        messages = (
            []
            if self.consuming.closed
            else [m for tag, m in list(qos._delivered.items()) if tag not in qos._dirty]
        )
        messages += [request.message for request in running_requests(self.worker.consumer.pool)]
        messages += self.worker.writes.messages()
        found = (getattr(message, _HIDDEN, None) for message in messages if not message.acknowledged)
        return list({hidden.receipt: hidden for hidden in found if hidden}.values())

    def _renew(self, queue: str, url: str, messages: list[_Hidden]) -> None:
        now, timeout = time.monotonic(), self._timeout(queue, url)
        entries = [
            {"Id": str(number), "ReceiptHandle": hidden.receipt, "VisibilityTimeout": seconds}
            for number, hidden in enumerate(messages)
            # SQS refuses a time that would end past its limit.
            if (seconds := int(min(timeout, hidden.received + LONGEST_HIDDEN - _ASSUMED - now))) > 0
        ]
        client = self.connection.default_channel.sqs(queue=queue)
        answer = client.change_message_visibility_batch(QueueUrl=url, Entries=entries) if entries else {}
        again = {int(entry["Id"]) for entry in answer.get("Failed", ()) if not entry["SenderFault"]}
        for number, hidden in enumerate(messages):
            hidden.renew_at = now if number in again else now + timeout / 3

    def _timeout(self, queue: str, url: str) -> int:
        if queue not in self._timeouts or time.monotonic() - self._timeouts[queue][1] > _READ_AGAIN:
            self._timeouts[queue] = max(self._read_timeout(queue, url), _SHORTEST), time.monotonic()
        return self._timeouts[queue][0]

    def _read_timeout(self, queue: str, url: str) -> int:
        """The queue's own. kombu's option only counts for a queue that it creates."""
        client = self.connection.default_channel.sqs(queue=queue)
        try:
            found = client.get_queue_attributes(QueueUrl=url, AttributeNames=["VisibilityTimeout"])
        except client.exceptions.ClientError as error:
            if not is_denial(error):
                raise
            warn_rarely(
                f"Cannot read the visibility timeout of {queue!r}, so it is taken to be {_ASSUMED} s", error
            )
            return _ASSUMED
        return int(found["Attributes"]["VisibilityTimeout"])


def _deliver(callback: Callable[[Any], Any], queue: str, message: Any) -> Any:
    delivery, now = message.delivery_info, time.monotonic()
    if raw := delivery.get("sqs_message"):
        # If the count was not fetched, any message may have come before.
        delivery["redelivered"] = raw.get("Attributes", {}).get("ApproximateReceiveCount") != "1"
        hidden = _Hidden(queue, delivery["sqs_queue"], raw["ReceiptHandle"], now, now + _FIRST_RENEWAL)
        setattr(message, _HIDDEN, hidden)
    return callback(message)
