"""A stand-in for kombu's producer, which keeps the message that Celery would have published."""

from typing import Any

from celery import Celery
from kombu.utils import json

from celery_retrykit.messages.envelope import Envelope, encode
from celery_retrykit.messages.routes import Route, as_first_sent, route_through

#: How to publish, and what only a delivery has. RabbitMQ would drop a message unseen at its `expiration`.
_NOT_PROPERTIES = {
    "declare",
    "retry",
    "retry_policy",
    "timeout",
    "confirm_timeout",
    "mandatory",
    "immediate",
    "redelivered",
    "expiration",
}


class Recorder:
    envelope: Envelope | None = None
    #: The address of Celery's own delayed delivery, which is right only if the message is published soon.
    delayed: Route | None = None

    def __init__(self, app: Celery, connection: Any) -> None:
        self.app, self.connection = app, connection
        #: The queues that Celery would have declared first.
        self.declare: list[Any] = []

    def publish(
        self,
        body: Any,
        exchange: Any = None,
        routing_key: str | None = None,
        serializer: str = "json",
        compression: str | None = None,
        headers: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if self.envelope:  # the event "task-sent", which the publisher sends once that is true
            return
        content_type, encoding, data = encode(body, serializer)
        # Celery's message protocol 1 has these in the body.
        in_body = ("id", "task", "retries", "eta", "expires") if isinstance(body, dict) else ()
        headers = {name: body.get(name) for name in in_body} | (headers or {})
        properties = {
            name: value for name, value in options.items() if name not in _NOT_PROPERTIES and _is_data(value)
        }
        address = getattr(exchange, "name", exchange) or "", routing_key or ""
        route = route_through(self.app, *as_first_sent(*address))
        if as_first_sent(*address) != address:
            self.delayed = route.but(exchange=address[0], routing_key=address[1], kind="exchange")
        self.declare += options.get("declare") or ()
        self.envelope = Envelope(data, content_type, encoding, headers, properties, route, compression)


def _is_data(value: object) -> bool:
    """Whether a transport could send the value. Celery also passes on objects of its own."""
    if isinstance(value, str | int | float):
        return True
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return value is not None
