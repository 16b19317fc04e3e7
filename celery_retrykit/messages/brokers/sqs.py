"""Amazon SQS as the broker. Nothing here imports boto3, which only those who use SQS have."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from celery import Celery

from celery_retrykit.messages.brokers.base import (
    TIMEOUT,
    Broker,
    BrokerUnavailable,
    Publish,
    QueueState,
    Unroutable,
)
from celery_retrykit.messages.routes import Route, bound_queues

#: SQS hides a message for no longer than this after it was received.
LONGEST_HIDDEN = 12 * 3600.0
_NO_QUEUE = ("AWS.SimpleQueueService.NonExistentQueue", "QueueDoesNotExist")
#: In the errors that are about one queue: its access policy, or the key that encrypts it.
_DENIALS = ("accessdenied", "kmsdisabled", "kmsnotfound", "kmsinvalid")
#: The errors that are about one message, such as its size. Any other, from throttling to a stale token, is an outage.
_REFUSALS = ("InvalidParameterValue", "InvalidMessageContents", "MissingParameter")
_LEAST_RETENTION = 4 * 86400


class SQS(Broker):
    is_tested = repeats = True
    keeps_order, length_lags = False, 60.0
    default_visibility_timeout = 1800.0

    def __init__(self, app: Celery, connection: Any) -> None:
        super().__init__(app, connection)
        bounds = {
            "connect_timeout": TIMEOUT / 2,
            "read_timeout": TIMEOUT,
            "retries": {"total_max_attempts": 1},
        }
        options = connection.transport_options
        options["client-config"] = (options.get("client-config") or {}) | bounds

    def eta_is_safe(self, wait: float) -> bool:
        """On a FIFO queue, a message that a worker holds blocks all the others of its group."""
        names = [*self.app.amqp.queues, *self.connection.transport_options.get("predefined_queues", ())]
        return super().eta_is_safe(wait) and not any(name.endswith(".fifo") for name in names)

    def put(self, channel: Any, route: Route, publish: Publish, headers: dict[str, Any]) -> None:
        # The bindings are in each process's own memory, and kombu drops a message that matches none.
        if route.exchange and not bound_queues(self.app, route.exchange, route.routing_key):
            raise Unroutable(
                f"No queue is bound to the exchange {route.exchange!r} by {route.routing_key!r}."
            )
        with _classified(channel, route.queue):
            super().put(channel, route, publish, headers)

    def ping(self, channel: Any) -> None:
        with suppress(Unroutable), _classified(channel, ""):  # a refusal is an answer
            if channel.predefined_queues:
                name, queue = next(iter(channel.predefined_queues.items()))
                channel.sqs(queue=name).get_queue_attributes(
                    QueueUrl=queue["url"], AttributeNames=["QueueArn"]
                )
            else:
                channel.sqs().list_queues(QueueNamePrefix=channel.queue_name_prefix, MaxResults=1)

    def look_at(self, channel: Any, queue: str) -> QueueState | None:
        name, counts = channel.canonical_queue_name(queue), "ApproximateNumberOfMessages"
        try:
            with _classified(channel, queue):
                client = channel.sqs(queue=name)
                url = channel._queue_cache.get(name) or client.get_queue_url(QueueName=name)["QueueUrl"]
                found = client.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
        except Unroutable as error:
            return QueueState(0) if _code_of(error.__cause__) in _NO_QUEUE else None
        hidden = sum(int(found.get(counts + kind, 0)) for kind in ("NotVisible", "Delayed"))
        return QueueState(int(found[counts]), hidden=hidden)

    def get_ready(self, channel: Any) -> None:
        """SQS charges for each request, so only a new channel is pinged. That also makes its client, which is slow."""
        if not getattr(channel, "retrykit_is_ready", False):
            self.ping(channel)
            channel.retrykit_is_ready = True

    def warnings_for(self, channel: Any, deliveries: int) -> Iterator[tuple[str, str]]:
        names = {channel.canonical_queue_name(name) for name in self.app.amqp.queues} | set(
            channel.predefined_queues
        )
        for name in sorted(names & set(channel._queue_cache)):
            client, url = channel.sqs(queue=name), channel._queue_cache[name]
            try:
                with _classified(channel, name):
                    found = client.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]
            except Unroutable as error:
                yield str(error), "See that the queue exists, and that this user may send to it and read it."
                continue
            most = int(json.loads(found.get("RedrivePolicy", "{}")).get("maxReceiveCount", deliveries))
            if most < deliveries:
                yield (
                    f"The redrive policy of {name!r} moves a message away after {most} deliveries, "
                    "so a job that keeps killing its worker can end there and get no row.",
                    f"Raise its maxReceiveCount to {deliveries} or more.",
                )
            if int(found.get("MessageRetentionPeriod", _LEAST_RETENTION)) < _LEAST_RETENTION:
                yield (
                    f"The queue {name!r} deletes a message unseen after less than four days.",
                    "Raise its MessageRetentionPeriod to 14 days.",
                )


def is_denial(error: Exception) -> bool:
    """SQS spells a code in several ways, such as KmsDisabled and KMS.DisabledException. kombu has a class too."""
    code = (_code_of(error) or type(error).__name__).replace(".", "").lower()
    return any(words in code for words in _DENIALS)


def _code_of(error: object) -> str:
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code") or "")


@contextmanager
def _classified(channel: Any, queue: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        code = _code_of(error)
        if code in _NO_QUEUE or type(error).__name__ == "UndefinedQueueException":
            channel._queue_cache.pop(channel.canonical_queue_name(queue), None)  # so that it is made anew
            raise Unroutable(f"No queue is named {queue!r}. {error}") from error
        if is_denial(error):
            raise Unroutable(f"SQS denies access to the queue {queue!r}. {error}") from error
        if (
            type(error).__module__.startswith("botocore")
            and code not in _REFUSALS
            and "Validation" not in type(error).__name__
        ):
            raise BrokerUnavailable(str(error)) from error
        raise
