"""What a broker can do, and how a message is put on it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from celery import Celery

from celery_retrykit.messages.routes import (
    Route,
    bound_queues,
    is_temporary,
    route_to,
)

#: The seconds for which a call to the broker may block.
TIMEOUT = 10.0


#: Publishes one message, given its headers and any more of kombu's options.
Publish = Callable[..., object]


class BrokerUnavailable(ConnectionError):
    """The broker cannot be reached, or takes no message at all for now."""


class Unroutable(Exception):
    """The broker is there, but has no queue for this message."""

    def __init__(self, message: str, is_final: bool = False) -> None:
        super().__init__(message)
        #: Waiting for the queue to appear would not help.
        self.is_final = is_final


def bounded_options(app: Celery) -> dict[str, Any]:
    """Transport options under which no call to a broker that is down blocks for long."""
    patient = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT / 2}
    return {**patient, **app.conf.broker_transport_options, "interval_start": 0, "interval_step": 0}


class Broker:
    """A transport that retrykit knows nothing special about."""

    #: The tests prove the guarantees on it.
    is_tested = False
    #: Its server can hold retrykit's own keys too.
    is_redis = False
    #: A sender hears that a message was taken only if it asks for confirmation.
    needs_confirms = False
    #: It drops a message at its `expiration`, unseen.
    drops_expired = False
    #: It may deliver a message again though that was acknowledged.
    repeats = False
    default_visibility_timeout: float | None = None
    #: A running job's message can stay unacknowledged for this many seconds at least. None if there is no limit.
    patience: float | None = None

    def __init__(self, app: Celery, connection: Any) -> None:
        self.app = app
        #: Never opened: retrykit's connections are copies of it.
        self.connection = connection
        self.name = str(connection.transport.driver_type)

    @property
    def visibility_timeout(self) -> float | None:
        """The seconds after which a message that is not acknowledged goes to another worker."""
        timeout = self.connection.transport_options.get("visibility_timeout", self.default_visibility_timeout)
        return None if timeout is None else float(timeout)

    @property
    def emulates_acks(self) -> bool:
        """Whether kombu itself lists the unacknowledged messages, on a single Redis server."""
        return False

    def eta_is_safe(self, wait: float) -> bool:
        """Whether a worker can hold a message for this long, with no duplicate and no stall."""
        return self.visibility_timeout is None or wait < self.visibility_timeout

    def priority_for(self, urgency: float) -> int:
        """A message's priority, given -1 for the last in line, 0 for the usual and 1 for the first."""
        return 5 + math.ceil(4 * urgency) if urgency > 0 else 5 + math.floor(5 * urgency)

    def route_of(self, name: str) -> Route:
        """The way back to the queue that has delivered a message."""
        queue = self.app.amqp.queues.get(name)
        return route_to(name, "temporary" if queue and is_temporary(queue) else "")

    def put(self, channel: Any, route: Route, publish: Publish, headers: dict[str, Any]) -> None:
        """Return only once the message is in a queue."""
        bound = bound_queues(self.app, route.exchange, route.routing_key) if route.exchange else []
        publish(headers=headers, declare=[queue for queue in bound if not is_temporary(queue)])

    def ping(self, channel: Any) -> None:
        """Return once the broker would take a message."""

    def doubts(self, channel: Any, deliveries: int) -> Iterator[tuple[str, str]]:
        """How its queues are set up to lose sight of a job, each with the fix. A job may need so many deliveries."""
        return iter(())

    def flush(self, channel: Any) -> None:
        """Send on what was published on the channel other than by `put`."""
