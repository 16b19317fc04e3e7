"""Putting an envelope on the broker, and knowing that it is there."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Any

from celery import Celery, signals
from kombu import Producer

from celery_retrykit.jobs.envelope import Envelope, UnreadableMessage

TIMEOUT = 10.0
_POOL_LIMIT = 10
REDIS_VISIBILITY_TIMEOUT = 3600.0


class BrokerUnavailable(ConnectionError):
    """The broker cannot be reached, so no message can be sent."""


def bounded_options(app: Celery) -> dict[str, Any]:
    """Transport options under which no call to a broker that is down blocks for long."""
    patient = {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT / 2}
    return {**patient, **app.conf.broker_transport_options, "interval_start": 0, "interval_step": 0}


def keep_one_client(channel: Any) -> None:
    """kombu's Redis channel makes a client for each command, which costs more than the command."""
    make = channel.conn_or_acquire
    if not isinstance(make, partial):
        with make() as client:
            channel.conn_or_acquire = partial(_given_or, client)


def _given_or(kept: Any, client: Any = None) -> AbstractContextManager[Any]:
    return nullcontext(client or kept)


class Publisher:
    """Has its own pool of connections, on which RabbitMQ confirms every message."""

    def __init__(self, app: Celery) -> None:
        self.app = app
        self._pools: dict[int, Any] = {}

    @cached_property
    def broker(self) -> Any:
        """The connection that the pooled ones are copied from. It is never opened."""
        options = bounded_options(self.app) | {"confirm_publish": True}
        broker = self.app.connection_for_write(transport_options=options)
        broker.transport_options["max_retries"] = max(len(broker.alt) - 1, 0)  # try each node once
        return broker

    @cached_property
    def driver(self) -> str:
        return str(self.broker.transport.driver_type)

    @property
    def visibility_timeout(self) -> float | None:
        default = REDIS_VISIBILITY_TIMEOUT if self.driver == "redis" else None
        timeout = self.broker.transport_options.get("visibility_timeout", default)
        return None if timeout is None or self.driver == "amqp" else float(timeout)

    def eta_is_safe(self, wait: float) -> bool:
        if self.driver == "amqp":
            # With any quorum queue, Celery no longer raises its prefetch for an ETA, which then blocks it.
            queues = list(self.app.amqp.queues.values())
            return all((queue.queue_arguments or {}).get("x-queue-type") != "quorum" for queue in queues)
        return self.visibility_timeout is None or wait < self.visibility_timeout

    def publish(self, envelope: Envelope, wait: float = 0.0) -> None:
        """Send the envelope, to run in `wait` seconds. Raises unless the broker has taken it."""
        headers = {**envelope.headers, "eta": eta_in(wait)}
        pid = os.getpid()  # a forked process must not use its parent's sockets
        pool = self._pools.get(pid) or self._pools.setdefault(pid, self.broker.Pool(_POOL_LIMIT))
        with pool.acquire(block=True, timeout=TIMEOUT) as connection:
            try:
                # Declaring on RabbitMQ fails if this process knows the queue by other arguments than its
                # workers do, so there it is left for a message that comes back.
                self._send(connection, envelope, headers, declare=self.driver != "amqp")
            except Exception:  # a pooled connection that has died, or a queue that is not there yet
                self._send(connection, envelope, headers, declare=True)
            if self.app.conf.task_send_sent_event:
                with suppress(Exception):  # an event is not worth sending the job twice for
                    self._send_event(connection, envelope, headers)

    def _send(self, connection: Any, envelope: Envelope, headers: dict[str, Any], declare: bool) -> None:
        route, channel = envelope.route, None
        try:
            channel = connection.default_channel
            if self.driver == "redis":
                keep_one_client(channel)
            Producer(channel, auto_declare=False).publish(
                envelope.body,
                content_type=envelope.content_type,
                content_encoding=envelope.content_encoding,
                compression=envelope.compression,
                headers=dict(headers),
                exchange=route.exchange,
                routing_key=route.routing_key,
                declare=self._queues(envelope) if declare else None,
                mandatory=True,
                timeout=TIMEOUT,
                **{"delivery_mode": 2, **envelope.properties},
            )
        except BaseException as error:
            with suppress(Exception):
                connection.collect()  # a confirmation may still be on its way, and would be taken for the next
            if channel is None and isinstance(error, Exception):
                raise BrokerUnavailable(str(error)) from error
            raise

    def _queues(self, envelope: Envelope) -> list[Any]:
        queues, route = self.app.amqp.queues, envelope.route
        if route.queue in queues:
            queue = queues[route.queue]
            return [] if queue.auto_delete or (self.driver != "amqp" and not route.exchange) else [queue]
        creates = self.driver == "amqp" and queues.create_missing and not route.exchange
        # Not added to the app's queues, from which a worker would then consume it.
        return [queues.new_missing(route.queue)] if creates else []

    def _send_event(self, connection: Any, envelope: Envelope, headers: dict[str, Any]) -> None:
        fields = {key: headers.get(key) for key in ("root_id", "parent_id", "retries", "eta", "expires")}
        fields |= {"args": headers.get("argsrepr"), "kwargs": headers.get("kwargsrepr")}
        fields |= {"uuid": envelope.task_id, "name": envelope.task_name, **envelope.route.model_dump()}
        self._events.publish("task-sent", fields, Producer(connection.default_channel, auto_declare=False))

    @cached_property
    def _events(self) -> Any:
        return self.app.events.Dispatcher(enabled=False, buffer_while_offline=False)


def eta_in(wait: float) -> str | None:
    """Always in UTC, where adding seconds cannot cross a change of the clocks."""
    return (datetime.now(UTC) + timedelta(seconds=wait)).isoformat() if wait > 0 else None


def announce(envelope: Envelope, trusted: bool = False) -> None:
    """Send Celery's publish signals, which a raw publish skips. Receivers may add to the headers."""
    body: object = envelope.body
    if signals.after_task_publish.receivers or len(signals.before_task_publish.receivers) > 1:  # one is ours
        with suppress(UnreadableMessage):
            body = envelope.payload(trusted)
    route = envelope.route
    details = {
        "body": body,
        "headers": envelope.headers,
        "exchange": route.exchange,
        "routing_key": route.routing_key,
    }
    signals.before_task_publish.send(
        envelope.task_name,
        **details,
        properties=dict(envelope.properties),
        declare=[],
        retry_policy={},
        resent=True,
    )
    signals.after_task_publish.send(envelope.task_name, **details)
