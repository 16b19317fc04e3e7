"""Commands on a connection that is kept, for those that every job makes. redis-py's client doubles their cost."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from redis import VERSION, RedisError

from celery_retrykit.outages.health import DEADLINE


def words(parts: Iterable[object]) -> list[bytes]:
    """Encode each part for Redis's protocol. A caller can keep the words that many commands share."""
    encoded = [part if isinstance(part, bytes) else str(part).encode() for part in parts]
    return [b"$%d\r\n%b\r\n" % (len(part), part) for part in encoded]


def send(connection: Any, *commands: Sequence[bytes], check_health: bool = False) -> None:
    """Each command is made of `words`."""
    pieces: list[bytes] = []
    for command in commands:
        pieces += (b"*%d\r\n" % len(command), *command)
    connection.send_packed_command([b"".join(pieces)], check_health)


def connect(pool: Any, options: dict[str, Any]) -> Any:
    """Open a connection outside the pool. It connects now, since at its first command it would not ask a Sentinel."""
    connection = pool.connection_class(**options)
    connection.connect()
    return connection


def connect_to_listen(pool: Any) -> Any:
    """It speaks the older protocol, whose pub/sub messages every version of redis-py reads alike."""
    own = {"socket_timeout": DEADLINE, "socket_connect_timeout": DEADLINE}
    if VERSION >= (5,):  # before that, there was no other
        own["protocol"] = 2
    return connect(
        pool, {k: v for k, v in pool.connection_kwargs.items() if not k.startswith("maint_")} | own
    )


class DirectConnections:
    def __init__(self, pool: Any) -> None:
        self.pool = pool
        self._pid = os.getpid()
        self._idle: list[Any] = []

    def call(self, *command: object) -> Any:
        if self._pid != os.getpid():
            self._pid, self._idle = os.getpid(), []
        connection = self._kept() or connect(self.pool, self.pool.connection_kwargs)
        try:
            send(connection, words(command), check_health=True)
            reply = connection.read_response()
        except BaseException:
            connection.disconnect()
            self._idle = []  # they lead to the same server
            raise
        self._idle.append(connection)
        return reply

    def _kept(self) -> Any:
        """An idle connection that is still open. One that the server has closed must not be taken for an outage."""
        with suppress(IndexError):
            while True:
                connection = self._idle.pop()
                with suppress(RedisError, OSError):
                    if not connection.can_read():
                        return connection
                connection.disconnect()
        return None
