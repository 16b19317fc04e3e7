"""What a broker can do, and how a message is put on it."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from celery import Celery
from kombu import Queue

from celery_retrykit.messages.routes import (
    Route,
    bound_queues,
    is_temporary,
    route_to,
)

#: The seconds for which a call to the broker may block.
TIMEOUT = 10.0
#: The transport options that say which queues are meant.
_PARTS_OF_AN_ADDRESS = ("master_name", "global_keyprefix", "region", "queue_name_prefix")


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


def _address_of(node: Any) -> str:
    host = str(node.hostname or "localhost").rpartition("@")[2].partition("?")[0]  # some are whole URLs
    return f"{host}:{node.port or node.transport.default_port}/{str(node.virtual_host or '').strip('/')}"


class QueueState(NamedTuple):
    #: The messages that no worker has. Zero also for a queue that does not exist.
    length: int
    #: None where the broker does not know.
    readers: int | None = None
    #: The messages that a worker has, where the broker counts them but cannot say which they are.
    hidden: int = 0


class Broker:
    """A transport that retrykit knows nothing special about."""

    #: The tests prove the guarantees on it.
    is_tested = False
    #: Its server can hold retrykit's own keys too.
    is_redis = False
    #: A sender hears that a message was taken only if it asks for confirmation.
    needs_confirms = False
    #: It may deliver a message again though that was acknowledged.
    repeats = False
    #: A queue gives out the messages of one priority in the order in which it got them.
    keeps_order = True
    #: For so many seconds, a queue's length may leave out a message.
    length_lags = 0.0
    default_visibility_timeout: float | None = None

    def __init__(self, app: Celery, connection: Any) -> None:
        self.app = app
        #: This connection is never opened. retrykit's connections are copies of it.
        self.connection = connection
        self.name = str(connection.transport.driver_type)

    @cached_property
    def addresses(self) -> tuple[str, ...]:
        """One for each node, with no user and no password. Two brokers with one in common are the same."""
        nodes, options = (
            [self.connection.clone() for _ in self.connection.alt],
            self.connection.transport_options,
        )
        for node, url in zip(nodes, self.connection.alt, strict=True):
            node.switch(url)
        more = "".join(f" {options[name]}" for name in _PARTS_OF_AN_ADDRESS if options.get(name))
        return tuple(sorted({_address_of(node) + more for node in nodes or [self.connection]}))

    @property
    def visibility_timeout(self) -> float | None:
        """The seconds after which a message that is not acknowledged goes to another worker."""
        timeout = self.connection.transport_options.get("visibility_timeout", self.default_visibility_timeout)
        return None if timeout is None else float(timeout)

    @property
    def emulates_acks(self) -> bool:
        """Whether kombu itself lists the unacknowledged messages, on a single Redis server."""
        return False

    @property
    def needs_a_look(self) -> bool:
        """Whether `eta_is_safe` needs to know something of the server, and no ping or publish has reached it yet."""
        return False

    def eta_is_safe(self, wait: float) -> bool:
        """Whether a worker can hold a message for this long, with no duplicate and no stall."""
        return self.visibility_timeout is None or wait < self.visibility_timeout

    def priority_for(self, urgency: float) -> int:
        """A message's priority, given -1 for the last in line, 0 for the usual and 1 for the first."""
        return 5 + math.ceil(4 * urgency) if urgency > 0 else 5 + math.floor(5 * urgency)

    def delivery_limit(self, queue: str) -> int | None:
        """How often the queue takes a message back before it drops it. None if there is no limit."""
        return None

    def route_of(self, name: str) -> Route:
        """The way back to the queue that has delivered a message."""
        queue = self.app.amqp.queues.get(name)
        return route_to(name, "temporary" if queue and is_temporary(queue) else "")

    def reaches_one_queue(self, route: Route) -> bool:
        """Whether the message is certain to be in `route.queue`, and that is a queue which lasts."""
        if route.kind != "exchange":
            return not route.kind
        bound = bound_queues(self.app, route.exchange, route.routing_key)
        return len(bound) == 1 and not self.route_of(bound[0].name).kind

    def look_at(self, channel: Any, queue: str) -> QueueState | None:
        """None if this broker cannot tell."""
        return None

    def take(self, channel: Any, queue: str) -> Any:
        """The queue's next message, or None. The broker keeps it until it is acknowledged."""
        return Queue(queue, no_declare=True)(channel).get(no_ack=False)

    def unacknowledged_ids(self, channel: Any) -> set[str]:
        """The task ids of the messages that any worker has, alive or dead, where the broker can list them."""
        return set()

    def read_marker(self, channel: Any, name: str) -> str | None:
        """What `write_marker` has left, or "" if that is gone. None if this broker cannot tell."""
        return None

    def write_marker(self, channel: Any, name: str, text: str, is_new: bool) -> bool:
        """Keep a text for as long as the broker keeps its messages. False if this broker cannot."""
        return False

    def put(self, channel: Any, route: Route, publish: Publish, headers: dict[str, Any]) -> None:
        """Return only once the message is in a queue."""
        bound = bound_queues(self.app, route.exchange, route.routing_key) if route.exchange else []
        publish(headers=headers, declare=[queue for queue in bound if not is_temporary(queue)])

    def takes_together(self, queue: str) -> bool:
        """Whether `put_together` can be used for this queue."""
        return False

    def put_together(
        self, channel: Any, queue: str, messages: Sequence[tuple[Publish, dict[str, Any]]]
    ) -> set[str]:
        """Put many messages straight in one queue. Returns the task ids of those that it does not have."""
        raise NotImplementedError

    def ping(self, channel: Any) -> None:
        """Return once the broker would take a message."""

    def get_ready(self, channel: Any) -> None:
        """Called before a publish that has a deadline.

        A publish that hangs may still arrive, but a ping is harmless.
        """
        self.ping(channel)

    def warnings_for(self, channel: Any, deliveries: int) -> Iterator[tuple[str, str]]:
        """Yield a warning and a fix for each way that the queues could lose a job within this many deliveries."""
        return iter(())

    def flush(self, channel: Any) -> None:
        """Send on what was published on the channel other than by `put`."""
