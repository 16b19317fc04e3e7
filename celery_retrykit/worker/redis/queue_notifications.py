"""Wakes an idle worker when any of its lists in Redis gets a message, and takes none.

No command waits on several lists without popping. But Redis tells a client that has asked for CLIENT TRACKING when a
key that it has read changes, so a connection of the listener's own asks whether the lists exist, and then listens.
"""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

from kombu.transport import redis
from redis import ResponseError

from celery_retrykit.log import error_line, logger
from celery_retrykit.outages import is_outage
from celery_retrykit.stores.redis.direct import connect_to_listen, send, words
from celery_retrykit.worker.probing import uses

_UNSUBSCRIBE, _SUBSCRIBE = (words([verb, "__redis__:invalidate"]) for verb in ("UNSUBSCRIBE", "SUBSCRIBE"))
_EXISTS = words(["EXISTS"])
_TRY_AGAIN = 30.0


def probe() -> None:
    uses(redis.MultiChannelPoller, "_register", "_fd_to_chan", "poller", "eventflags")
    uses(redis.MultiChannelPoller, "on_readable", "_fd_to_chan", "can_consume", "handlers")


class _AsAChannel:
    """kombu's poller calls a channel's handler, but not while its prefetch is full. This one never is."""

    def __init__(self, notify: Callable[..., None]) -> None:
        self.qos, self.handlers, self._poll_error = self, {"notify": notify}, notify

    def can_consume(self) -> bool:
        return True


class QueueListener:
    def __init__(self, channel: Any, hub: Any, on_message: Callable[[], None]) -> None:
        self.pool, self.cycle, self.hub, self.on_message = (
            channel.pool,
            channel.connection.cycle,
            hub,
            on_message,
        )
        #: Its socket's number, while it listens.
        self._fd: int | None = None
        self._connection: Any = None
        self._out_until = 0.0

    @property
    def is_listening(self) -> bool:
        return self._fd is not None

    def listen(self, keys: list[bytes]) -> bool:
        """It notifies at once if a list has a message. False if it cannot be used, as behind some proxies."""
        if monotonic() < self._out_until:
            return False
        was_connected = self._connection is not None
        try:
            connection = self._connection or self._connect()
            send(connection, _UNSUBSCRIBE, _EXISTS + keys, _SUBSCRIBE)
            while not isinstance(filled := connection.read_response(), int):  # skips old notifications
                pass
            connection.read_response()
            is_quiet = not (filled or connection.can_read())
        except Exception as error:
            self.close()
            if is_for_good := isinstance(error, ResponseError) and not is_outage(error):
                logger.info("This worker polls Redis, which has refused to wake it (%s)", error_line(error))
            if is_for_good or not was_connected:
                self._out_until = float("inf") if is_for_good else monotonic() + _TRY_AGAIN
            return False
        if is_quiet:
            self._fd = fd = connection._sock.fileno()
            self.cycle._fd_to_chan[fd] = _AsAChannel(self._notify), "notify"
            self.cycle.poller.register(fd, self.cycle.eventflags)
        else:
            self.on_message()
        return True

    def stop(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            self.cycle._fd_to_chan.pop(fd, None)
            with suppress(KeyError, ValueError, OSError):  # the poller is closed with a lost connection
                (self.hub.remove if self.hub else self.cycle.poller.unregister)(fd)

    def close(self) -> None:
        self.stop()
        connection, self._connection = self._connection, None
        if connection:
            connection.disconnect()

    def _notify(self, *_: object) -> None:
        self.stop()
        self.on_message()

    def _connect(self) -> Any:
        self._connection = connection = connect_to_listen(self.pool)
        connection.send_command("CLIENT", "ID")
        connection.send_command("CLIENT", "TRACKING", "ON", "REDIRECT", connection.read_response())
        connection.read_response()
        return connection
