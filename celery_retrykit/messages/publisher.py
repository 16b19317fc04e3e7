"""Putting an envelope on the broker, and knowing that it is there."""

import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Any

from celery import Celery, signals
from kombu import Producer

from celery_retrykit.messages.broker import TIMEOUT, Broker, broker_of
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage

_POOL_LIMIT = 10


class BrokerUnavailable(ConnectionError):
    """The broker cannot be reached, so no message can be sent."""


class Publisher:
    """Has its own pool of connections, on which RabbitMQ confirms every message."""

    def __init__(self, app: Celery) -> None:
        self.app = app
        self._pools: dict[int, Any] = {}
        #: Called with the channel before each publish. A worker puts one of its patches here.
        self.prepare_channel: Callable[[Any], None] = lambda channel: None

    @cached_property
    def broker(self) -> Broker:
        return broker_of(self.app)

    def publish(self, envelope: Envelope, wait: float = 0.0) -> None:
        """Send the envelope, to run in `wait` seconds. Raises unless the broker has taken it."""
        headers = {**envelope.headers, "eta": eta_in(wait)}
        pid = os.getpid()  # a forked process must not use its parent's sockets
        pool = self._pools.get(pid) or self._pools.setdefault(pid, self.broker.connection.Pool(_POOL_LIMIT))
        with pool.acquire(block=True, timeout=TIMEOUT) as connection:
            try:
                self._send(connection, envelope, headers, after_failure=False)
            except Exception:  # a pooled connection that has died, or a queue that is not there yet
                self._send(connection, envelope, headers, after_failure=True)
            if self.app.conf.task_send_sent_event:
                with suppress(Exception):  # an event is not worth sending the job twice for
                    self._send_event(connection, envelope, headers)

    def _send(
        self, connection: Any, envelope: Envelope, headers: dict[str, Any], after_failure: bool
    ) -> None:
        route, channel = envelope.route, None
        try:
            channel = connection.default_channel
            self.prepare_channel(channel)
            Producer(channel, auto_declare=False).publish(
                envelope.body,
                content_type=envelope.content_type,
                content_encoding=envelope.content_encoding,
                compression=envelope.compression,
                headers=dict(headers),
                exchange=route.exchange,
                routing_key=route.routing_key,
                declare=self.broker.queues_to_declare(route, after_failure),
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


def announce(envelope: Envelope, trusted: bool = False) -> Callable[[], object]:
    """Send `before_task_publish`, which a raw publish skips. Its receivers may add to the headers.

    Returns the function that sends `after_task_publish`. Tracers open a span in one signal and close it in the
    other, so the two share a copy of the caller's context, whatever happens between them.
    """
    body: object = envelope.body
    if signals.after_task_publish.receivers or len(signals.before_task_publish.receivers) > 1:  # one is ours
        with suppress(UnreadableMessage):
            body = envelope.payload(trusted)
    route, context = envelope.route, copy_context()
    details = {
        "sender": envelope.task_name,
        "body": body,
        "headers": envelope.headers,
        "exchange": route.exchange,
        "routing_key": route.routing_key,
    }
    more = {"properties": dict(envelope.properties), "declare": [], "retry_policy": {}, "resent": True}
    context.run(signals.before_task_publish.send, **details, **more)
    return partial(context.run, signals.after_task_publish.send, **details)
