"""The patch "redis-acks": the unacknowledged messages of a worker on Redis, where kombu only emulates acknowledgement.

While the worker lives, its messages stay hidden from others, however short the visibility timeout.
When Redis goes away, the worker lives on, and settles what the dead channel held once Redis is back.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery import signals
from celery.worker import state
from celery.worker.consumer import Consumer
from kombu import Message
from kombu.transport import redis, virtual
from redis import ConnectionError as RedisConnectionError
from redis import ResponseError

from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.brokers.base import bounded_options
from celery_retrykit.outages import is_from_a_replica, is_outage
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.stores.starts import Unacked
from celery_retrykit.worker.host import Worker, is_stopping
from celery_retrykit.worker.prefork.running_jobs import running_requests
from celery_retrykit.worker.probing import has, uses
from celery_retrykit.worker.redis.dead_workers import DeadWorkers
from celery_retrykit.worker.redis.fetch import fetcher_of

_CONNECTED_FOR = 86400
_WHILE_SICK = 0.5


def probe() -> None:
    uses(virtual.QoS, "__init__", "_delivered", "_dirty", "_quick_ack")
    uses(virtual.QoS, "restore_unacked_once", "restore_unacked")
    has(redis.QoS, "restore_by_tag", "restore_visible")
    uses(Consumer, "connect", "connection_for_read")
    uses(Consumer, "start", "blueprint", "start", "connection_errors")
    has(redis.Channel, "unacked_index_key", "visibility_timeout", "global_keyprefix")
    has(state, "active_requests")
    uses(Message, "ack", "_state")


def install(worker: Worker) -> None:
    messages = worker.unacked = UnackedMessages(worker)
    blueprint = worker.consumer.blueprint
    blueprint.start = partial(_reconnect_if_sick, blueprint.start)
    _leave_overdue_messages_to_us(worker.consumer)
    worker.on_connect.append(messages.adopt)
    worker.on_shutdown.append(messages.close)
    # The acknowledgements that were to go with the next fetch must not wait, since there may be none.
    signals.worker_shutting_down.connect(lambda **_: worker.runtime.wake(messages), weak=False)


def _leave_overdue_messages_to_us(consumer: Any) -> None:
    """kombu puts them back by this worker's clock, through any channel of its connection and from the start."""
    restore_visible, connect = redis.QoS.restore_visible, consumer.connection_for_read

    def connection_for_read(*args: Any, **kwargs: Any) -> Any:
        connection = connect(*args, **kwargs)
        connection.is_swept_by_retrykit = True
        return connection

    def on_other_connections(qos: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(qos.channel.connection.client, "is_swept_by_retrykit"):
            restore_visible(qos, *args, **kwargs)

    consumer.connection_for_read, redis.QoS.restore_visible = connection_for_read, on_other_connections


def _reconnect_if_sick(start: Callable[[Any], None], consumer: Any) -> None:
    """Celery connects again after a lost connection, but exits when a full Redis or a replica refuses a command."""
    try:
        start(consumer)
    except ResponseError as error:
        if not is_outage(error):
            raise
        report_failure("Cannot use Redis as the broker now; this worker waits until it can", error)
        time.sleep(_WHILE_SICK)
        raise RedisConnectionError(str(error)) from error


def _remove(channel: Any, tag: str) -> None:
    """kombu's own removal is a transaction, which a full Redis refuses even though it frees memory."""
    with channel.conn_or_acquire() as client:
        pipeline = client.pipeline(transaction=False)
        pipeline.hdel(channel.unacked_key, tag).zrem(channel.unacked_index_key, tag).execute()


class UnackedMessages:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.runtime, self.writes, self.consumer = worker.runtime, worker.writes, worker.consumer
        self.dead_workers = DeadWorkers(worker, self._own_channel)
        self._connected_key = f"{self.runtime.prefix}:connected:{worker.name}"
        self._lock = threading.Lock()
        self._channel: Any = None
        #: Tags of a dead channel whose jobs go on here, each with its request if it has one.
        self._orphans: dict[str, Any] = {}
        #: Tags to settle through a connection of our own: true to put the message back, false to remove it.
        self._owed: dict[str, bool] = {}
        self._connection: Any = None
        self._up_since: float | None = None
        self._idle_orphans: set[str] = set()

    def adopt(self, channel: Any) -> None:
        """Take charge of the consumer's new channel."""
        if self._channel is not None:
            self._let_go(self._channel)
        self._channel = channel
        channel.basic_ack = partial(self._ack, channel)
        channel.basic_reject = partial(self._reject, channel)
        channel.qos.restore_unacked = partial(self._let_go, channel)
        try:  # before the first fetch
            self.dead_workers.client.set(self._connected_key, 1, ex=_CONNECTED_FOR)
            self.dead_workers.workers.beat_without_looking(self.dead_workers.name)
        except Exception as error:
            report_failure("Cannot tell the other workers that this one is alive", error)

    def entry_of(self, message: Any) -> Unacked:
        channel = message.channel
        keys = (channel.global_keyprefix + key for key in (channel.unacked_key, channel.unacked_index_key))
        return Unacked(message.delivery_tag, next(keys), next(keys), self._connected_key)

    def is_taken_back(self, message: Any) -> bool:
        """Whether the message has been put back on its queue, as happens while its worker is frozen."""
        entry, client = self.entry_of(message), self.dead_workers.client
        with suppress(Exception):  # a copy would still find the start mark
            return not client.hexists(entry.messages_key, entry.tag) and bool(
                client.exists(entry.connected_key)
            )
        return False

    def acknowledge_now(self, message: Any, is_removed: bool) -> bool:
        """Not with the next fetch. `is_removed` says that Redis no longer lists it. False if that is still owed."""
        channel, tag = message.channel, message.delivery_tag
        message._state = "ACK"
        if is_removed:
            channel.qos._quick_ack(tag)
            with self._lock:
                self._orphans.pop(tag, None)
        return is_removed or self._settle(channel, tag, False, partial(_remove, channel, tag))

    def _ack(self, channel: Any, tag: str, multiple: bool = False) -> None:
        fetcher = fetcher_of(channel) if channel is self._channel and not channel.closed else None
        if is_stopping() or not (fetcher and fetcher.takes_along(tag)):
            self._settle(channel, tag, False, partial(_remove, channel, tag))

    def _reject(self, channel: Any, tag: str, requeue: bool = False) -> None:
        self._settle(
            channel,
            tag,
            requeue,
            partial(channel.qos.reject, tag, requeue=True) if requeue else partial(_remove, channel, tag),
        )

    def _settle(self, channel: Any, tag: str, put_back: bool, directly: Any) -> bool:
        if channel is self._channel and not channel.closed:
            try:
                directly()
                return True
            except Exception as error:
                report_failure("Cannot acknowledge a message now; it will be done when Redis is back", error)
                if is_from_a_replica(error):
                    channel.pool.disconnect(inuse_connections=False)
            finally:
                channel.qos._quick_ack(tag)  # frees its place in the prefetch
        with self._lock:
            self._orphans.pop(tag, None)
            self._owed[tag] = put_back
        self.runtime.wake(self)
        return False

    def _let_go(self, channel: Any, client: Any = None) -> None:
        """In place of kombu's restore at closing, which puts back running jobs and raises if Redis is gone."""
        if channel is not self._channel:
            return
        busy = self._busy() if self.worker.runs_duties else {}
        with self._lock:
            self._owe_acknowledged()
            for tag in self._held():
                if tag in busy:
                    self._orphans[tag] = busy[tag]
                else:
                    self._owed.setdefault(tag, True)
            self._channel = None
        if self.worker.runs_duties:
            self.runtime.wake(self)
        else:
            self.close()

    def close(self) -> None:
        """At shutdown, settle whatever is left."""
        self._owe_acknowledged()
        self._owed = dict.fromkeys(self._orphans, True) | self._owed
        self._orphans = {}
        try:
            for put_back in sorted(set(self._owed.values())):
                self._settle_owed(self._own_channel(), put_back)
            if self._channel is None:  # it has let go of every message
                self.dead_workers.workers.forget(self.dead_workers.name)
                self.dead_workers.client.delete(self._connected_key)
        except Exception as error:
            warn_rarely("Cannot put messages back; they return after the visibility timeout", error)
        self._disconnect()

    def _owe_acknowledged(self) -> None:
        """Those that were to go with a fetch, in case it fails or is never sent. Removing one twice does no harm."""
        if fetcher := fetcher_of(self._channel):
            self._owed |= dict.fromkeys(fetcher.acknowledged.copy(), False)

    def _held(self) -> list[str]:
        if self._channel is None:
            return []
        qos, fetcher = self._channel.qos, fetcher_of(self._channel)
        # `_delivered` has every message that the channel took; `_dirty`, those that are settled.
        tags = [tag for tag in list(qos._delivered) if tag not in qos._dirty]
        return [*tags, pending] if fetcher and (pending := fetcher.pending_tag) else tags

    def _busy(self) -> dict[str, Any]:
        running = running_requests(self.consumer.pool)
        requests = {request.message.delivery_tag: request for request in running}
        return {message.delivery_tag: None for message in self.writes.messages()} | requests

    def keep(self) -> float:
        """A duty: keep this worker's messages hidden, settle those that wait for it, and put back overdue ones."""
        try:
            channel = self._own_channel()
            self._put_back_stopped_orphans()
            with self._lock:
                self._owe_acknowledged()
            self._settle_owed(channel, put_back=False)  # first, since a full Redis refuses all the rest
            with self._lock:
                tags = [*self._held(), *self._orphans, *self._owed]
            if tags:
                channel.client.zadd(channel.unacked_index_key, dict.fromkeys(tags, time.time()), xx=True)
            self.dead_workers.client.expire(self._connected_key, _CONNECTED_FOR)
            self._settle_owed(channel, put_back=True)
            self._sweep(channel)
        except Exception as error:
            report_failure(
                "Cannot reach Redis to renew this worker's hold on its messages; it is tried again", error
            )
            self._disconnect()
            return 0.2  # to be there before any sweep, when it returns
        return float(min(channel.visibility_timeout / 5, 2.0))

    def _put_back_stopped_orphans(self) -> None:
        """Those that were cancelled, and will never be acknowledged. Seen twice, since a job may be ending."""
        busy = self._busy() if self._orphans else {}
        with self._lock:
            idle = {
                t
                for t, request in self._orphans.items()
                if t not in busy and request and not request.acknowledged
            }
            for tag in idle & self._idle_orphans:
                del self._orphans[tag]
                self._owed[tag] = True
            self._idle_orphans = idle

    def _settle_owed(self, channel: Any, put_back: bool) -> None:
        for tag in [tag for tag, wanted in reversed(list(self._owed.items())) if wanted == put_back]:
            if put_back:
                channel.qos.restore_by_tag(tag)
            else:
                _remove(channel, tag)
            del self._owed[tag]

    def _sweep(self, channel: Any) -> None:
        self._up_since = self._up_since or time.monotonic()
        # After an outage, live workers need time to speak up.
        if time.monotonic() - self._up_since >= min(channel.visibility_timeout, 5.0):
            self.dead_workers.put_back_overdue()

    def _own_channel(self) -> Any:
        if self._connection is None:
            self._connection = self.runtime.app.connection_for_read(
                transport_options=bounded_options(self.runtime.app)
            )
            self._connection.transport_options["max_retries"] = max(len(self._connection.alt) - 1, 0)
        return self._connection.default_channel

    def _disconnect(self) -> None:
        connection, self._connection, self._up_since = self._connection, None, None
        if connection:
            connection.collect()
