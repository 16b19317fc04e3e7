"""What an app's broker can do. No other module asks which transport it is."""

from typing import Any

from celery import Celery

from celery_retrykit.messages.header import Route

#: The seconds for which a call to the broker may block.
TIMEOUT = 10.0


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
    default_visibility_timeout: float | None = None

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

    def queues_to_declare(self, route: Route, after_failure: bool) -> list[Any]:
        queue = self.app.amqp.queues.get(route.queue)
        return [queue] if queue and route.exchange and not queue.auto_delete else []


class Redis(Broker):
    is_tested = is_redis = True
    default_visibility_timeout = 3600.0

    @property
    def emulates_acks(self) -> bool:
        is_cluster = "cluster" in type(self.connection.transport).__module__
        return not is_cluster and bool(self.connection.transport_options.get("ack_emulation", True))


class RabbitMQ(Broker):
    is_tested = needs_confirms = True

    @property
    def visibility_timeout(self) -> None:
        return None

    def eta_is_safe(self, wait: float) -> bool:
        # With any quorum queue, Celery no longer raises its prefetch for an ETA, which then blocks the worker.
        queues = list(self.app.amqp.queues.values())
        return all((queue.queue_arguments or {}).get("x-queue-type") != "quorum" for queue in queues)

    def queues_to_declare(self, route: Route, after_failure: bool) -> list[Any]:
        # Declaring fails if this process knows the queue by other arguments than its workers do.
        if not after_failure:
            return []
        queues = self.app.amqp.queues
        if route.queue in queues:
            return [] if queues[route.queue].auto_delete else [queues[route.queue]]
        # It is not added to the app's queues, because a worker would then consume from it.
        return [queues.new_missing(route.queue)] if queues.create_missing and not route.exchange else []


_BY_TRANSPORT: dict[str, type[Broker]] = {"redis": Redis, "amqp": RabbitMQ}


def broker_of(app: Celery) -> Broker:
    connection = app.connection_for_write(transport_options=bounded_options(app) | {"confirm_publish": True})
    connection.transport_options["max_retries"] = max(len(connection.alt) - 1, 0)  # try each node once
    return _BY_TRANSPORT.get(connection.transport.driver_type, Broker)(app, connection)
