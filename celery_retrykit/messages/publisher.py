"""Putting an envelope on the broker, and knowing that it is there."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Any, TypeVar

from celery import Celery, signals
from kombu import Producer
from kombu.common import maybe_declare

from celery_retrykit.messages.brokers import broker_of
from celery_retrykit.messages.brokers.base import (
    TIMEOUT,
    Broker,
    BrokerUnavailable,
    Publish,
    QueueState,
    Unroutable,
)
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.messages.header import HEADER
from celery_retrykit.messages.routes import Route, narrowed
from celery_retrykit.outages import is_outage
from celery_retrykit.outages.health import DEADLINE, Health
from celery_retrykit.outages.threads import Threads

_POOL_LIMIT = 10
#: A pooled connection that has died fails sooner than this.
_AT_ONCE = 0.5
_BACKEND_DEADLINE = 0.25
T = TypeVar("T")


class BackendUnavailable(ConnectionError):
    """A chord's last member waits until the result backend knows how many there are."""


class Publisher:
    """Has its own pool of connections."""

    def __init__(self, app: Celery) -> None:
        self.app = app
        self._pools: dict[int, Any] = {}
        self._health = Health("the broker", self.ping)
        self._promptness = Health("the broker", self.ping)
        self._backend_health = Health("the result backend", lambda: app.backend.client.ping())
        self._threads = Threads("publishing")
        #: Called with the channel before each publish. A worker puts one of its patches here.
        self.prepare_channel: Callable[[Any], None] = lambda channel: None
        #: The same patch's quick way for simple messages, given with their headers. It marks those that it has sent.
        self.push: Callable[[Any, Sequence[tuple[Envelope, dict[str, Any]]], list[bool]], None] | None = None

    @cached_property
    def broker(self) -> Broker:
        return broker_of(self.app)

    def ping(self) -> None:
        self._on_a_channel(self.broker.ping)

    def get_ready(self) -> None:
        self._on_a_channel(self.broker.get_ready)

    def eta_is_safe(self, wait: float) -> bool:
        if self.broker.needs_a_look:
            with suppress(Exception):  # it stays unknown, which is not safe
                self.within(DEADLINE, self.ping)
        return self.broker.eta_is_safe(wait)

    def within(self, deadline: float, use_the_broker: Callable[[], object]) -> None:
        """For a caller that cannot wait. Once the broker has been too slow, this raises at once until it answers."""
        self._promptness.call(self._threads.run, deadline, use_the_broker)

    def look_at(self, queue: str) -> QueueState | None:
        return self.ask(lambda channel: self.broker.look_at(channel, queue))

    def unacknowledged_ids(self) -> set[str]:
        return self.ask(self.broker.unacknowledged_ids)

    def ask(self, question: Callable[[Any], T]) -> T:
        """The question is given a channel."""
        answers: list[T] = []
        self._call(lambda channel: answers.append(question(channel)))
        return answers[-1]

    def set_chord_size(self, group_id: str, size: int) -> None:
        try:
            set_size = partial(self.app.backend.set_chord_size, group_id, size)
            self._backend_health.call(self._threads.run, _BACKEND_DEADLINE, set_size)
        except Exception as error:
            raise BackendUnavailable(str(error)) from error

    def publish(self, envelope: Envelope, wait: float | None = 0.0, declare: Sequence[Any] = ()) -> None:
        """Send the envelope, to run in `wait` seconds or else at its own ETA. Raises unless it is in a queue."""
        if _has_chord_sizes(envelope):
            for group_id, size in ((header := envelope.header()).chord_sizes or {}).items():
                self.set_chord_size(group_id, size)
            envelope = envelope.with_headers(header.but(chord_sizes=None))
        headers = _headers(envelope, wait)
        if self.push and not declare and _is_simple(envelope):
            self._call(partial(self._push, [(envelope, headers)], [False]))
        else:
            self._call(partial(self._put, envelope, headers, declare))
        if self.app.conf.task_send_sent_event and headers.get("task") == envelope.headers.get("task"):
            with suppress(Exception):  # an event is not worth sending the job twice for
                self._on_a_channel(partial(self._send_event, envelope, headers))

    def publish_together(self, envelopes: Sequence[Envelope]) -> list[bool]:
        """Send in few round trips those that need nothing more, to run now, and say which are in their queues."""
        simple = {
            n: (each, _headers(each, 0)) for n, each in enumerate(envelopes) if self._goes_with_others(each)
        }
        messages, taken = list(simple.values()), [False] * len(simple)

        def push_all(channel: Any) -> None:
            self.broker.ping(channel)  # all that is written to a server that hangs may yet arrive
            (self._push if self.push else self._put_together)(messages, taken, channel)

        if len(simple) > 1 and not self.app.conf.task_send_sent_event:
            try:
                self._call(push_all)
            except Exception as error:  # the rest are tried one by one, which finds the one at fault
                if isinstance(error, BrokerUnavailable) and not any(taken):
                    raise
        sent = dict(zip(simple, taken, strict=True))
        return [sent.get(number, False) for number in range(len(envelopes))]

    def _goes_with_others(self, envelope: Envelope) -> bool:
        return _is_simple(envelope) and bool(self.push or self.broker.takes_together(envelope.route.queue))

    def _put_together(
        self, messages: list[tuple[Envelope, dict[str, Any]]], taken: list[bool], channel: Any
    ) -> None:
        by_queue: defaultdict[str, dict[int, tuple[Envelope, dict[str, Any]]]] = defaultdict(dict)
        for number, message in enumerate(messages):
            if not taken[number]:
                by_queue[message[0].route.queue][number] = message
        producer = Producer(channel, auto_declare=False)
        for queue, some in by_queue.items():
            ways = [(_way_to_publish(producer, each, each.route), headers) for each, headers in some.values()]
            returned = self.broker.put_together(channel, queue, ways)
            for number, (envelope, _) in some.items():
                taken[number] = envelope.task_id not in returned

    def _push(self, messages: list[tuple[Envelope, dict[str, Any]]], taken: list[bool], channel: Any) -> None:
        assert self.push
        self.push(channel, messages, taken)

    def _call(self, use: Callable[[Any], None]) -> None:
        try:
            self._health.call(self._on_a_channel, use)
        except Exception as error:
            if is_outage(error) and not isinstance(error, BrokerUnavailable):
                raise BrokerUnavailable(str(error) or type(error).__name__) from error
            raise

    def _on_a_channel(self, use: Callable[[Any], None]) -> None:
        pid = os.getpid()  # a forked process must not use its parent's sockets
        pool = self._pools.get(pid) or self._pools.setdefault(pid, self.broker.connection.Pool(_POOL_LIMIT))
        connection, started = pool.acquire(block=True, timeout=TIMEOUT), time.monotonic()
        try:
            self._use(connection, use)
        except Exception as error:
            # After a hang the message may yet arrive, so only a quick failure is tried again here.
            if not is_outage(error) or time.monotonic() - started > _AT_ONCE:
                raise
            connection.maybe_switch_next()
            self._use(connection, use)
        finally:
            connection.release()  # a `with` would close it after any error, even a refusal

    def _use(self, connection: Any, use: Callable[[Any], None]) -> None:
        channel = None
        try:
            channel = connection.default_channel
            self.prepare_channel(channel)
            use(channel)
        except Unroutable:
            raise
        except BaseException as error:
            with suppress(Exception):
                connection.collect()  # an answer may still be on its way, and would be taken for the next
            if channel is None and isinstance(error, Exception):
                raise BrokerUnavailable(str(error)) from error
            raise

    def _put(self, envelope: Envelope, headers: dict[str, Any], declare: Sequence[Any], channel: Any) -> None:
        for entity in declare:
            maybe_declare(entity, channel)
        route = narrowed(self.app, envelope.route)
        self.broker.put(
            channel,
            route,
            _way_to_publish(Producer(channel, auto_declare=False), envelope, route),
            dict(headers),
        )

    def _send_event(self, envelope: Envelope, headers: dict[str, Any], channel: Any) -> None:
        fields = {key: headers.get(key) for key in ("root_id", "parent_id", "retries", "eta", "expires")}
        fields |= {"args": headers.get("argsrepr"), "kwargs": headers.get("kwargsrepr")}
        fields |= {
            "uuid": envelope.task_id,
            "name": envelope.task_name,
            **envelope.route.model_dump(exclude={"kind"}),
        }
        self._events.publish("task-sent", fields, Producer(channel, auto_declare=False))
        self.broker.flush(channel)

    @cached_property
    def _events(self) -> Any:
        return self.app.events.Dispatcher(enabled=False, buffer_while_offline=False)


def _way_to_publish(producer: Producer, envelope: Envelope, route: Route) -> Publish:
    return partial(
        producer.publish,
        envelope.body,
        content_type=envelope.content_type,
        content_encoding=envelope.content_encoding,
        compression=envelope.compression,
        exchange=route.exchange,
        routing_key=route.routing_key,
        timeout=TIMEOUT,
        **{"delivery_mode": 2, **envelope.properties},
    )


def _headers(envelope: Envelope, wait: float | None) -> dict[str, Any]:
    headers = envelope.headers | ({} if wait is None else {"eta": eta_in(wait)})
    if (name := envelope.name_on_the_wire) != envelope.task_name:
        headers["task"] = name
    return headers


def _has_chord_sizes(envelope: Envelope) -> bool:
    return '"chord_sizes"' in str(envelope.headers.get(HEADER))


def _is_simple(envelope: Envelope) -> bool:
    return not (
        envelope.route.exchange or envelope.route.kind or envelope.compression or _has_chord_sizes(envelope)
    )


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
