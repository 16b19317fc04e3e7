"""Which queue delivered a message. Neither kombu nor Celery says, and an exchange can feed several."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import HEADER
from celery_retrykit.messages.routes import Route, as_first_sent
from celery_retrykit.runtime import Runtime

_QUEUE = "retrykit_queue"


def note_queues(channel: Any) -> None:
    """Make each message that the channel delivers name its queue."""
    consume = channel.basic_consume

    def basic_consume(queue: str, *args: Any, callback: Callable[[Any], Any], **options: Any) -> Any:
        return consume(queue, *args, callback=partial(_deliver, callback, queue), **options)

    channel.basic_consume = basic_consume


def _deliver(callback: Callable[[Any], Any], queue: str, message: Any) -> Any:
    message.delivery_info[_QUEUE] = queue
    return callback(message)


def envelope_of(runtime: Runtime, message: Any, headers: dict[str, Any]) -> Envelope:
    delivery = message.delivery_info
    address = delivery.get("exchange") or "", delivery.get("routing_key") or ""
    exchange, routing_key = as_first_sent(*address)
    queue = delivery.get(_QUEUE, routing_key)
    content = message.body, message.content_type, message.content_encoding
    route = runtime.broker.route_of(queue)
    envelope = Envelope.arrived(*content, headers, message.properties, route, not message.errors)
    if (exchange, routing_key) != address:
        # Celery's delayed delivery can double a message, as parking can. It is known by its ETA in the same way.
        header = envelope.header()
        envelope = envelope.with_headers(header.but(eta=header.eta or headers.get("eta")))
    if not exchange and routing_key == queue:
        return envelope
    header = envelope.header().but(sent_as=Route(exchange=exchange, routing_key=routing_key, queue=queue))
    # A requeued job must stay with its row.
    return envelope.with_headers(header if header.generation else header.as_copy_on(queue))


def as_the_task_sees_it(envelope: Envelope) -> dict[str, str]:
    """The exchange and routing key of the job's first message, for as long as the job stays on that queue."""
    # Most have none, and reading a header takes time.
    if '"sent_as"' not in str(envelope.headers.get(HEADER)):
        return {}
    sent_as = envelope.header().sent_as
    return (
        sent_as.model_dump(include={"exchange", "routing_key"})
        if sent_as and sent_as.queue == envelope.route.queue
        else {}
    )
