"""Redis and Valkey as the broker."""

from typing import Any

from kombu.common import maybe_declare

from celery_retrykit.messages.brokers.base import Broker, Publish, Unroutable
from celery_retrykit.messages.routes import (
    Route,
    bindings,
    bound_queues,
    exchange_type,
    is_temporary,
    route_to,
)


class Redis(Broker):
    is_tested = is_redis = True
    default_visibility_timeout = 3600.0

    @property
    def emulates_acks(self) -> bool:
        is_cluster = "cluster" in type(self.connection.transport).__module__
        return not is_cluster and bool(self.connection.transport_options.get("ack_emulation", True))

    def priority_for(self, urgency: float) -> int:
        """kombu keeps four lists for a queue, and reads the lowest first."""
        return 0 if urgency >= 0.5 else 3 if urgency > 0 else 6 if urgency == 0 else 9

    def route_of(self, name: str) -> Route:
        queue = self.app.amqp.queues.get(name)
        if queue and any(exchange.type == "fanout" for exchange, _ in bindings(queue)):
            return route_to(name, "subscription")
        return super().route_of(name)

    def put(self, channel: Any, route: Route, publish: Publish, headers: dict[str, Any]) -> None:
        if route.kind == "subscription":
            raise Unroutable(
                f"On Redis the fanout queue {route.queue!r} takes no message of its own.", is_final=True
            )
        if route.exchange and not self._reaches_a_queue(channel, route):
            raise Unroutable(
                f"No queue is bound to the exchange {route.exchange!r} by {route.routing_key!r}."
            )
        publish(headers=headers)

    def _reaches_a_queue(self, channel: Any, route: Route) -> bool:
        """Here kombu does the routing, by the bindings in Redis and by what the channel was told of the exchange."""
        for queue in bound_queues(self.app, route.exchange, route.routing_key):
            if not is_temporary(queue):
                maybe_declare(queue, channel)
        table = channel.get_table(route.exchange)
        stored_type = "topic" if any(pattern for _, pattern, _ in table) else "direct"
        if table and route.exchange not in channel.state.exchanges:
            channel.exchange_declare(route.exchange, exchange_type(self.app, route.exchange) or stored_type)
        return bool(
            table and channel.typeof(route.exchange).lookup(table, route.exchange, route.routing_key, None)
        )

    def ping(self, channel: Any) -> None:
        channel.client.ping()
