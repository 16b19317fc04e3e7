"""Commands on a connection that is kept, for those that every job makes. redis-py's client doubles their cost."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from redis import RedisError


def words(parts: Iterable[object]) -> list[bytes]:
    """Each as Redis's protocol has it. Those that many commands share are worth keeping."""
    encoded = [part if isinstance(part, bytes) else str(part).encode() for part in parts]
    return [b"$%d\r\n%b\r\n" % (len(part), part) for part in encoded]


def send(connection: Any, *commands: Sequence[bytes], check_health: bool = False) -> None:
    """Each command is made of `words`."""
    packed = b"".join([b"*%d\r\n%b" % (len(command), b"".join(command)) for command in commands])
    connection.send_packed_command([packed], check_health)


def connect(pool: Any, options: dict[str, Any]) -> Any:
    """Apart from the pool. Left to connect at its first command, it would not ask a Sentinel where to."""
    connection = pool.connection_class(**options)
    connection.connect()
    return connection


class Line:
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
        """One that the server has closed while it was idle must not be taken for a dead server."""
        with suppress(IndexError):
            while True:
                connection = self._idle.pop()
                with suppress(RedisError, OSError):
                    if not connection.can_read():
                        return connection
                connection.disconnect()
        return None
