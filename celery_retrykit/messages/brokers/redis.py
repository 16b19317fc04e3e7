"""Redis and Valkey as the broker."""

import re
import time
from typing import Any

from kombu.common import maybe_declare
from kombu.utils.json import dumps, loads

from celery_retrykit.messages.brokers.base import Broker, Publish, QueueState, Unroutable
from celery_retrykit.messages.routes import (
    Route,
    bindings,
    bound_queues,
    exchange_type,
    is_temporary,
    route_to,
)

#: In the JSON of a message, whose body is in base64.
_ID = re.compile(rb'"(?:id|correlation_id)": ?"([^"]*)"')
# KEYS: kombu's hash and index of unacknowledged messages, then the queue's lists. ARGV: its name as JSON, the time.
_TAKE = """
for list = 3, #KEYS do
  local message = redis.call('LINDEX', KEYS[list], -1)
  if message then
    local tag = cjson.decode(message).properties.delivery_tag
    redis.call('HSET', KEYS[1], tag, '[' .. message .. ', "", ' .. ARGV[1] .. ']')
    redis.call('ZADD', KEYS[2], ARGV[2], tag)
    return redis.call('RPOP', KEYS[list])
  end
end
"""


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

    def look_at(self, channel: Any, queue: str) -> QueueState:
        return QueueState(channel._size(queue))

    def take(self, channel: Any, queue: str) -> Any:
        """kombu's own way has the message in this process's memory alone for a moment."""
        if not self.emulates_acks:
            return super().take(channel, queue)
        lists = (channel._q_for_pri(queue, step) for step in channel.priority_steps)
        keys = [
            channel.global_keyprefix + key for key in (channel.unacked_key, channel.unacked_index_key, *lists)
        ]
        if not (raw := channel.client.eval(_TAKE, len(keys), *keys, dumps(queue), time.time())):
            return None
        message = channel.message_to_python(loads(raw))
        channel.qos.append(message, message.delivery_tag)
        return message

    def unacknowledged_ids(self, channel: Any) -> set[str]:
        # The client puts the app's prefix only before the keys of the commands that kombu itself uses.
        entries = channel.client.hscan_iter(f"{channel.global_keyprefix}{channel.unacked_key}", count=500)
        return {str(found[1], "utf-8", "replace") for _, entry in entries for found in _ID.finditer(entry)}

    def read_marker(self, channel: Any, name: str) -> str:
        return str(channel.client.get(name) or b"", "ascii")

    def write_marker(self, channel: Any, name: str, text: str, is_new: bool) -> bool:
        return bool(channel.client.set(name, text, xx=not is_new))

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
