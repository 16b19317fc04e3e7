"""The patch "redis-fetch": takes a message from Redis so that it is never in this process alone.

kombu pops a message with BRPOP, and only then lists it as unacknowledged. A worker that dies between the
two, or a Redis that stops there, loses the job. Here one script does both, and a listener tells an idle worker
when to run it. Without the listener, the worker waits on one list, and looks at all of them whenever the wait ends.
"""

import threading
from functools import cache, partial
from itertools import count
from queue import Empty
from time import monotonic, time
from typing import Any, NamedTuple
from uuid import uuid4

import kombu
from kombu.transport import redis, virtual
from kombu.utils import json
from redis import ConnectionError as RedisConnectionError
from redis import ResponseError

from celery_retrykit.log import logger
from celery_retrykit.messages.codec import from_json
from celery_retrykit.outages import is_from_a_replica, is_outage
from celery_retrykit.outages.reporting import report_outage
from celery_retrykit.stores.redis.client import try_fetching
from celery_retrykit.stores.redis.direct import send, words
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses
from celery_retrykit.worker.redis import queue_notifications

#: An idle worker looks this often even while it listens, which also keeps its connections alive.
_LOOK, _LOOK_AS_A_FOLLOWER = 1.0, 4.0
_WAIT = 0.1

# An entry in kombu's hash is [message, exchange, routing key]; this one leads back to its own queue.
# The keys are that hash, its index, and the lists of each queue. The arguments are the new tag, the time, the number
# of queues, their names, and then the tags that are acknowledged.
_TAKE = """
redis.call('HDEL', KEYS[1], ARGV[1])  -- a write, which a replica refuses even when there is nothing to take
local queues = tonumber(ARGV[3])
local steps = (#KEYS - 2) / queues
for i = 4 + queues, #ARGV do
  redis.call('HDEL', KEYS[1], ARGV[i])
  redis.call('ZREM', KEYS[2], ARGV[i])
end
local function have_messages()
  for first = 3, #KEYS, 1000 do  -- Lua unpacks no more than 8,000 values
    if redis.call('EXISTS', unpack(KEYS, first, math.min(first + 999, #KEYS))) > 0 then return true end
  end
end
for step = 0, have_messages() and steps - 1 or -1 do
  for queue = 0, queues - 1 do
    local message = redis.call('RPOP', KEYS[3 + queue * steps + step])
    if message then
      redis.call('HSET', KEYS[1], ARGV[1], '[' .. message .. ',"",' .. ARGV[4 + queue] .. ']')
      redis.call('ZADD', KEYS[2], ARGV[2], ARGV[1])
      return queue .. ' ' .. step .. (have_messages() and ' 1 ' or ' 0 ') .. message
    end
  end
end
"""
_EVAL = words(["EVAL", _TAKE])


class _Queue(NamedTuple):
    """As `words`: the key of each of its lists, by priority, and its name in JSON."""

    keys: list[bytes]
    name: bytes


def probe() -> None:
    uses(redis.MultiChannelPoller, "_register_BRPOP", "_brpop_start", "_in_poll")
    uses(redis.MultiChannelPoller, "on_readable", "handlers")
    uses(redis.Channel, "_brpop_start", "_queue_cycle", "_q_for_pri", "priority_steps", "_in_poll")
    uses(redis.Channel, "_brpop_read", "_deliver", "rotate")
    uses(redis.QoS, "append", "_raw", "unacked_key", "unacked_index_key")
    uses(virtual.Channel, "basic_consume", "append", "delivery_tag")
    queue_notifications.probe()


def install(worker: Worker) -> None:
    listeners: list[queue_notifications.QueueListener] = []

    def close_listener() -> None:
        while listeners:
            listeners.pop().close()

    def on_connect(channel: Any) -> None:
        close_listener()
        worker.main_loop.fetches_atomically = _can_fetch_atomically(channel)
        if worker.main_loop.fetches_atomically:
            fetcher = Fetcher(channel, worker)
            fetcher.install()
            listeners.append(fetcher.listener)

    worker.on_connect.append(on_connect)
    worker.on_shutdown.append(close_listener)


def fetcher_of(channel: Any) -> "Fetcher | None":
    return getattr(channel, "retrykit_fetcher", None)


class Fetcher:
    """Replaces the two halves of a channel's BRPOP, `_brpop_start` and `_brpop_read`."""

    def __init__(self, channel: Any, worker: Worker) -> None:
        self.channel, self.is_following = channel, worker.notices.is_following
        self.listener = queue_notifications.QueueListener(channel, worker.consumer.hub, self._on_message)
        #: The tag of a message that may have been taken, but has not been read yet.
        self.pending_tag: str | None = None
        #: The tags of acknowledged messages that Redis may still list, and how many of them are on their way.
        self.acknowledged: list[str] = []
        self._on_their_way = 0
        self._tags = map(f"{worker.name}-{uuid4().hex[:8]}-{{}}".format, count())
        self._own_keys = words(
            channel.global_keyprefix + key for key in (channel.unacked_key, channel.unacked_index_key)
        )
        self._queue = cache(self._describe)
        self._queues: list[str] = []
        #: The queue of the last message, and the number of its list.
        self._last = ("", 0)
        self._idle = False
        self._next_look = 0.0
        #: Redis has refused the last command, as it does when it is full, or a replica.
        self._was_refused = False

    def install(self) -> None:
        channel = self.channel
        channel.retrykit_fetcher, channel._brpop_start = self, self.start
        channel._brpop_read = channel.handlers["BRPOP"] = self.read
        # The script has done what QoS.append does in Redis; its base class has the rest.
        channel.qos.append = partial(virtual.QoS.append, channel.qos)

    def takes_along(self, tag: str) -> bool:
        """Acknowledge with the next fetch, if that is about to be sent. It saves a busy worker a round trip."""
        channel, is_the_loop = self.channel, threading.current_thread() is threading.main_thread()
        is_waiting = channel._in_poll and not self.pending_tag
        if is_waiting or self._was_refused or not (is_the_loop and channel.active_queues):
            return False
        channel.qos._quick_ack(tag)
        if not channel.qos.can_consume():
            return False
        self.acknowledged.append(tag)
        self._idle = False
        return True

    def start(self, timeout: float | None = None) -> None:
        channel, listener = self.channel, self.listener
        if not (queues := channel._queue_cycle.consume(len(channel.active_queues))):
            return
        if listener.is_listening:
            if monotonic() >= self._next_look or queues != self._queues:
                listener.stop()
                self._idle = False
            elif self._idle:
                return
        self._queues = queues
        keys = [key for queue in queues for key in self._queue(queue).keys]
        if self._idle and not self._was_refused and listener.listen(keys) and self._idle:
            self._next_look = monotonic() + (_LOOK_AS_A_FOLLOWER if self.is_following() else _LOOK)
            return
        command = self._wait(keys) if self._idle else self._take(keys)
        channel._in_poll, channel._brpop_sent_at = channel.client.connection, monotonic()
        send(channel._in_poll, command, check_health=True)

    def _describe(self, queue: str) -> _Queue:
        channel = self.channel
        keys = (channel.global_keyprefix + channel._q_for_pri(queue, step) for step in channel.priority_steps)
        return _Queue(words(keys), *words([json.dumps(queue)]))

    def _on_message(self) -> None:
        self._idle = False

    def _take(self, keys: list[bytes]) -> list[bytes]:
        # If an earlier reply was lost, its message is left under its own tag for the sweep.
        self.pending_tag, self._on_their_way = next(self._tags), len(self.acknowledged)
        size, *given = words([len(keys) + 2, self.pending_tag, time(), len(self._queues), *self.acknowledged])
        names = [self._queue(queue).name for queue in self._queues]
        return [*_EVAL, size, *self._own_keys, *keys, *given[:3], *names, *given[3:]]

    def _wait(self, keys: list[bytes]) -> list[bytes]:
        """Neither command changes anything, and a Redis that refuses writes takes the first."""
        if self._was_refused:
            stream = f"{self.channel.global_keyprefix}retrykit:pause"
            return words(["XREAD", "BLOCK", int(_WAIT * 1000), "STREAMS", stream, "$"])
        queue, step = self._last
        key = self._queue(queue).keys[step] if queue in self._queues else keys[0]
        return [*words(["BLMOVE"]), key, key, *words(["RIGHT", "RIGHT", _WAIT])]

    def read(self, **_: Any) -> bool:
        channel = self.channel
        try:
            reply = channel.client.connection.read_response()
        except channel.connection_errors:
            channel.client.connection.disconnect()
            raise
        except ResponseError as error:
            if not is_outage(error):
                raise
            report_outage(error, "Cannot fetch from Redis as usual; this worker goes on trying")
            if is_from_a_replica(error):
                if kombu.VERSION < (5, 7):  # it may never poll again if only this connection is closed
                    raise RedisConnectionError(str(error)) from error
                channel.client.connection.disconnect()
            self._idle, self._was_refused, self.pending_tag = True, True, None
            self.listener.stop()
            raise Empty from None
        finally:
            channel._in_poll = None
        # kombu 5.7 signs in with a provider's new token here, between one command and the next.
        if sign_in_again := getattr(channel, "_flush_brpop_reauth", None):
            sign_in_again()
        tag, self.pending_tag, self._was_refused = self.pending_tag, None, False
        if tag:
            del self.acknowledged[: self._on_their_way]
        # A notification meanwhile has stopped the listener, which looks again before it listens.
        self._idle = bool(tag) and not self.acknowledged
        if not (tag and reply):
            raise Empty
        index, step, more, data = reply.split(b" ", 3)
        self._last = (queue := self._queues[int(index)]), int(step)
        self._idle = self._idle and more == b"0"
        self.listener.stop()
        channel._queue_cycle.rotate(queue)
        try:
            message = from_json(data)
            message["properties"]["delivery_tag"] = tag
            channel.connection._deliver(message, queue)
        except (ValueError, KeyError, TypeError, AttributeError):
            if tag in channel.qos._delivered:
                raise
            # Not a message of kombu's. Passed on as the body of one, it gets a row.
            properties = {"delivery_tag": tag, "delivery_info": {"exchange": "", "routing_key": queue}}
            channel.connection._deliver({"body": data, "properties": properties}, queue)
        while self.acknowledged and not channel.qos.can_consume():  # so no fetch follows to take them along
            channel.basic_ack(self.acknowledged.pop())
        return True


def _can_fetch_atomically(channel: Any) -> bool:
    try:
        with channel.conn_or_acquire() as client:
            try_fetching(client, channel.global_keyprefix)
    except ResponseError as error:
        if is_outage(error):  # it knows the command
            return True
        logger.warning(
            "A worker that dies as it fetches can lose a job: Redis 6.2 and scripts are needed (%s)", error
        )
        return False
    return True
