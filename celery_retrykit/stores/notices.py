"""The leader's notices, which it publishes in Redis several times a second.

A process that hears them is a follower. It reads the database when a notice says that something has changed, and
leaves the polling for due jobs to the leader. Nothing depends on them: a process that hears none polls for itself.
"""

import json
import math
import random
import time
from typing import Any, NamedTuple

from celery_retrykit.stores.dispatchers import Dispatcher
from celery_retrykit.stores.redis.client import Client
from celery_retrykit.stores.redis.direct import connect_to_listen

NOTICE_FORMAT = 1
PUBLISH_EVERY, LISTEN_EVERY = 0.3, 0.1
#: With no notice for this long, a follower polls for itself. A pause must still reach it within a second.
SILENT_AFTER = 0.55
#: A firewall can drop a connection without closing it, so one that has brought nothing for this long is replaced.
_CONNECT_AGAIN_AFTER = 10.0


class Notice(NamedTuple):
    sender: str
    #: For each set of tasks, by its digest: the name of the dispatcher that leads it.
    leaders: dict[str, str]
    #: These two change whenever the pauses and overrides do, or the cancelled jobs.
    controls: str
    cancellations: str = ""
    #: See tracking/reports.py.
    check_before: int = 0


class Notices:
    """One thread calls `receive`. Any may call `latest`."""

    def __init__(self, client: Client | None, prefix: str, suffix: str) -> None:
        self.client, self.channel = client, f"{prefix}:notices:{NOTICE_FORMAT}{suffix}"
        #: As this process has last read it from the list. A copy of the database may have another on this Redis.
        self.leader: Dispatcher | None = None
        self._connection: Any = None
        self._heard: tuple[Notice | None, float] = None, -math.inf
        self._connect_at = 0.0

    def latest(self) -> Notice | None:
        notice, at = self._heard
        return notice if time.monotonic() - at < SILENT_AFTER else None

    def is_following(self) -> bool:
        return self.latest() is not None

    def is_following_a_worker(self) -> bool:
        return self.is_following() and bool((leader := self.leader) and leader.is_worker)

    def publish(self, notice: Notice) -> None:
        assert self.client
        self.client.publish(self.channel, json.dumps(notice))

    def receive(self) -> None:
        try:
            if time.monotonic() >= self._connect_at:
                self._connect()
            while self._connection and self._connection.can_read():
                kind, _, data = self._connection.read_response()
                if kind == b"message":
                    self._take(Notice(*json.loads(data)))
        except Exception:
            self.close()
            self._connect_at = time.monotonic() + random.uniform(1, _CONNECT_AGAIN_AFTER)
            raise

    def close(self) -> None:
        connection, self._connection, self._heard = self._connection, None, (None, -math.inf)
        if connection:
            connection.disconnect()

    def _take(self, notice: Notice) -> None:
        if self.leader and notice.sender == self.leader.name:
            self._heard = notice, time.monotonic()
            self._connect_at = time.monotonic() + _CONNECT_AGAIN_AFTER

    def _connect(self) -> None:
        assert self.client
        self.close()
        self.client.ping()  # this fails at once if Redis is known to hang
        self._connection = connect_to_listen(self.client.connection_pool)
        self._connection.send_command("SUBSCRIBE", self.channel)
        self._connect_at = time.monotonic() + _CONNECT_AGAIN_AFTER
