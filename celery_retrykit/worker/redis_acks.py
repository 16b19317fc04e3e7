"""The patch "redis-acks": the unacknowledged messages of a worker on Redis, where kombu only emulates acknowledgement.

While the worker lives, its messages stay hidden from others, however short the visibility timeout.
When Redis goes away, the worker lives on, and settles what the dead channel held once Redis is back.
"""

import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from celery.worker import state
from celery.worker.consumer import Consumer
from kombu.transport import redis, virtual
from redis import ConnectionError as RedisConnectionError
from redis import ResponseError

from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.brokers.base import bounded_options
from celery_retrykit.outages import is_from_a_replica, is_outage
from celery_retrykit.ticker import Ticker
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import has, uses
from celery_retrykit.worker.redis_fetch import fetcher_of
from celery_retrykit.worker.running_jobs import running_requests

_SWEEP_LIMIT = 200
_WHILE_SICK = 0.5


def probe() -> None:
    uses(virtual.QoS, "__init__", "_delivered", "_dirty", "_quick_ack")
    uses(virtual.QoS, "restore_unacked_once", "restore_unacked")
    has(redis.QoS, "restore_by_tag", "restore_visible")
    uses(Consumer, "start", "blueprint", "start", "connection_errors")
    has(redis.Channel, "unacked_index_key", "visibility_timeout", "global_keyprefix")
    has(state, "active_requests")


def install(worker: Worker) -> None:
    messages = UnackedMessages(worker)
    blueprint = worker.consumer.blueprint
    blueprint.start = partial(_reconnect_if_sick, blueprint.start)
    worker.tickers.append(messages.ticker)
    worker.on_connect.append(messages.adopt)
    worker.on_shutdown.append(messages.close)


def _reconnect_if_sick(start: Callable[[Any], None], consumer: Any) -> None:
    """Celery connects again after a lost connection, but exits when a full Redis or a replica refuses a command."""
    try:
        start(consumer)
    except ResponseError as error:
        if not is_outage(error):
            raise
        time.sleep(_WHILE_SICK)
        raise RedisConnectionError(str(error)) from error


def _remove(channel: Any, tag: str) -> None:
    """kombu's own removal is a transaction, which a full Redis refuses even though it frees memory."""
    with channel.conn_or_acquire() as client:
        pipeline = client.pipeline(transaction=False)
        pipeline.hdel(channel.unacked_key, tag).zrem(channel.unacked_index_key, tag).execute()


class UnackedMessages:
    def __init__(self, worker: Worker) -> None:
        self.runtime, self.writes, self.consumer = worker.runtime, worker.writes, worker.consumer
        self.ticker = Ticker(self.runtime, {"held messages": self._tick})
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
        channel.qos.restore_visible = lambda *args, **kwargs: None  # `_sweep` does that
        channel.qos.restore_unacked = partial(self._let_go, channel)

    def _ack(self, channel: Any, tag: str, multiple: bool = False) -> None:
        fetcher = fetcher_of(channel) if channel is self._channel and not channel.closed else None
        if not (fetcher and fetcher.takes_along(tag)):
            self._settle(channel, tag, False, partial(_remove, channel, tag))

    def _reject(self, channel: Any, tag: str, requeue: bool = False) -> None:
        self._settle(
            channel,
            tag,
            requeue,
            partial(channel.qos.reject, tag, requeue=True) if requeue else partial(_remove, channel, tag),
        )

    def _settle(self, channel: Any, tag: str, put_back: bool, directly: Any) -> None:
        if channel is self._channel and not channel.closed:
            try:
                directly()
                return
            except Exception as error:
                warn_rarely("Cannot acknowledge a message now; it will be done when Redis is back", error)
                if is_from_a_replica(error):
                    channel.pool.disconnect(inuse_connections=False)
            finally:
                channel.qos._quick_ack(tag)  # frees its place in the prefetch
        with self._lock:
            self._orphans.pop(tag, None)
            self._owed[tag] = put_back
        self.ticker.wake()

    def _let_go(self, channel: Any, client: Any = None) -> None:
        """In place of kombu's restore at closing, which puts back running jobs and raises if Redis is gone."""
        if channel is not self._channel:
            return
        busy = self._busy() if self.ticker.is_running else {}
        with self._lock:
            self._owe_acknowledged()
            for tag in self._held():
                if tag in busy:
                    self._orphans[tag] = busy[tag]
                else:
                    self._owed.setdefault(tag, True)
            self._channel = None
        if self.ticker.is_running:
            self.ticker.wake()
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

    def _tick(self) -> float:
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
            self._settle_owed(channel, put_back=True)
            self._sweep(channel)
        except Exception as error:
            warn_rarely("Cannot reach Redis to keep this worker's messages", error)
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
        """Put back the messages of dead workers. kombu looks only every 100 s, behind a lock of 5 minutes."""
        now, timeout = time.time(), channel.visibility_timeout
        self._up_since = self._up_since or now
        if now - self._up_since < min(timeout, 5.0):  # after an outage, live workers need time to speak up
            return
        key = channel.global_keyprefix + channel.unacked_index_key  # kombu does not prefix this command
        for tag in channel.client.zrangebyscore(key, 0, now - timeout, 0, _SWEEP_LIMIT):
            try:
                channel.qos.restore_by_tag(tag.decode())
            except ValueError as error:
                warn_rarely("Cannot put back a message that is not JSON", error)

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
