"""The patch "redis-fetch": takes a message from Redis so that it is never in this process alone.

kombu pops a message with BRPOP, and only then lists it as unacknowledged. A worker that dies between the
two, or a Redis that stops there, loses the job. Here one script does both. Since no command waits on several
lists without popping, an idle worker waits on one, and looks at all of them each time that the wait ends.
"""

import threading
from functools import cache, partial
from queue import Empty
from time import monotonic, time
from typing import Any
from uuid import uuid4

import kombu
from kombu.transport import redis, virtual
from kombu.utils import json
from redis import ConnectionError as RedisConnectionError
from redis import ResponseError

from celery_retrykit.log import logger, warn_rarely
from celery_retrykit.outages import is_from_a_replica, is_outage
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses

_WAIT = 0.1

# An entry in kombu's hash is [message, exchange, routing key]; this one leads back to its own queue.
# The arguments are the new tag, the time, the queue of each list, and then the tags that are acknowledged.
_TAKE = """
for i = #KEYS + 1, #ARGV do
  redis.call('HDEL', KEYS[1], ARGV[i])
  redis.call('ZREM', KEYS[2], ARGV[i])
end
for i = 3, #KEYS do
  local message = redis.call('RPOP', KEYS[i])
  if message then
    redis.call('HSET', KEYS[1], ARGV[1], '[' .. message .. ',"",' .. ARGV[i] .. ']')
    redis.call('ZADD', KEYS[2], ARGV[2], ARGV[1])
    local more = 0
    for first = 3, #KEYS, 1000 do  -- Lua unpacks no more than 8,000 values
      more = more + redis.call('EXISTS', unpack(KEYS, first, math.min(first + 999, #KEYS)))
    end
    return {i - 3, message, more}
  end
end
"""


_quoted = cache(json.dumps)


def probe() -> None:
    uses(redis.MultiChannelPoller, "_register_BRPOP", "_brpop_start", "_in_poll")
    uses(redis.MultiChannelPoller, "on_readable", "handlers")
    uses(redis.Channel, "_brpop_start", "_queue_cycle", "_q_for_pri", "priority_steps", "_in_poll")
    uses(redis.Channel, "_brpop_read", "_deliver", "rotate")
    uses(redis.QoS, "append", "_raw", "unacked_key", "unacked_index_key")
    uses(virtual.Channel, "basic_consume", "append", "delivery_tag")


def install(worker: Worker) -> None:
    worker.on_connect.append(
        lambda channel: Fetcher(channel).install() if _can_fetch_atomically(channel) else None
    )


def fetcher_of(channel: Any) -> "Fetcher | None":
    return getattr(channel, "retrykit_fetcher", None)


class Fetcher:
    """Replaces the two halves of a channel's BRPOP, `_brpop_start` and `_brpop_read`."""

    def __init__(self, channel: Any) -> None:
        self.channel = channel
        #: The tag of a message that may have been taken, but has not been read yet.
        self.pending_tag: str | None = None
        #: The tags of acknowledged messages that Redis may still list, and how many of them are on their way.
        self.acknowledged: list[str] = []
        self._on_their_way = 0
        self._lists: list[tuple[str, str]] = []
        self._wait_on: str | None = None
        self._idle = False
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
        if channel._in_poll or self._was_refused or not (is_the_loop and channel.active_queues):
            return False
        channel.qos._quick_ack(tag)
        if not channel.qos.can_consume():
            return False
        self.acknowledged.append(tag)
        self._idle = False
        return True

    def start(self, timeout: float | None = None) -> None:
        channel, prefix = self.channel, self.channel.global_keyprefix
        if not (queues := channel._queue_cycle.consume(len(channel.active_queues))):
            return
        self._lists = [
            (prefix + channel._q_for_pri(q, step), q) for step in channel.priority_steps for q in queues
        ]
        keys = [key for key, _ in self._lists]
        command: tuple[Any, ...]
        if self._idle and self._was_refused:
            command = (
                "XREAD",
                "BLOCK",
                int(_WAIT * 1000),
                "STREAMS",
                f"{prefix}retrykit:pause",
                "$",
            )  # only waits
        elif self._idle:
            key = self._wait_on if self._wait_on in keys else keys[0]
            command = ("BLMOVE", key, key, "RIGHT", "RIGHT", _WAIT)  # changes nothing
        else:
            # If an earlier reply was lost, its message is left under its own tag for the sweep.
            self.pending_tag = str(uuid4())
            keys = [prefix + channel.unacked_key, prefix + channel.unacked_index_key, *keys]
            names, self._on_their_way = [_quoted(queue) for _, queue in self._lists], len(self.acknowledged)
            command = ("EVAL", _TAKE, len(keys), *keys, self.pending_tag, time(), *names, *self.acknowledged)
        channel._in_poll, channel._brpop_sent_at = channel.client.connection, monotonic()
        channel.client.connection.send_command(*command)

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
            warn_rarely("Cannot fetch from Redis as usual; this worker goes on trying", error)
            if is_from_a_replica(error):
                if kombu.VERSION < (5, 7):  # it may never poll again if only this connection is closed
                    raise RedisConnectionError(str(error)) from error
                channel.client.connection.disconnect()
            self._idle, self._was_refused, self.pending_tag = True, True, None
            raise Empty from None
        finally:
            channel._in_poll = None
        # kombu 5.7 signs in with a provider's new token here, between one command and the next.
        if sign_in_again := getattr(channel, "_flush_brpop_reauth", None):
            sign_in_again()
        if not self._idle:
            del self.acknowledged[: self._on_their_way]
        was_idle, self._idle = self._idle, not self._idle
        tag, self.pending_tag, self._was_refused = self.pending_tag, None, False
        if was_idle or not reply:
            raise Empty
        index, data, more = reply
        self._wait_on, queue = self._lists[index]
        self._idle = not more
        channel._queue_cycle.rotate(queue)
        try:
            message = json.loads(data)
            message["properties"]["delivery_tag"] = tag
            channel.connection._deliver(message, queue)
        except (ValueError, KeyError, TypeError, AttributeError):
            if tag in channel.qos._delivered:
                raise
            # Not a message of kombu's. Passed on as the body of one, it gets a row.
            properties = {"delivery_tag": tag, "delivery_info": {"exchange": "", "routing_key": queue}}
            channel.connection._deliver({"body": data, "properties": properties}, queue)
        return True


def _can_fetch_atomically(channel: Any) -> bool:
    try:
        with channel.conn_or_acquire() as client:
            key = f"{channel.global_keyprefix}retrykit:probe"
            client.execute_command("EVAL", "return 1", 0)
            client.execute_command("LMOVE", key, key, "RIGHT", "RIGHT")
    except ResponseError as error:
        if is_outage(error):  # it knows the command
            return True
        logger.warning(
            "A worker that dies as it fetches can lose a job: Redis 6.2 and scripts are needed (%s)", error
        )
        return False
    return True
