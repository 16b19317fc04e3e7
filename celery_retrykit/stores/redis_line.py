"""Commands on a connection that is kept, for one that every job makes. redis-py's client doubles their cost."""

import os
from typing import Any


class Line:
    def __init__(self, pool: Any) -> None:
        self.pool = pool
        self._pid = os.getpid()
        self._idle: list[Any] = []

    def call(self, *command: object) -> Any:
        if self._pid != os.getpid():
            self._pid, self._idle = os.getpid(), []
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self.pool.connection_class(**self.pool.connection_kwargs)
        try:
            connection.send_command(*command, check_health=False)
            reply = connection.read_response()
        except BaseException:
            connection.disconnect()
            raise
        self._idle.append(connection)
        return reply
