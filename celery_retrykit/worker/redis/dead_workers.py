"""Putting back the unacknowledged messages that no live worker holds, where Redis is the broker.

The tag of a message that retrykit has fetched starts with its worker's name, so it goes back as soon as that worker
is dead. Any other goes back after the visibility timeout.
"""

import time
from collections.abc import Callable
from itertools import islice
from typing import Any

from celery_retrykit.log import warn_rarely
from celery_retrykit.stores.redis import client as redis_client
from celery_retrykit.stores.redis.workers import RedisWorkers
from celery_retrykit.tracking.heartbeat import Heartbeat
from celery_retrykit.worker.host import Worker

_AT_ONCE = 200


class DeadWorkers:
    def __init__(self, worker: Worker, own_channel: Callable[[], Any]) -> None:
        runtime, self.name, self.own_channel = worker.runtime, worker.name, own_channel
        # On the broker's own server: a worker that cannot reach some other store still holds its messages.
        self.client: Any = (
            redis_client.from_broker(runtime.broker.connection)
            if runtime.settings.REDIS_URL
            else runtime.redis
        )
        self.workers = RedisWorkers(self.client, f"{runtime.prefix}:consumers")
        self.heartbeat = Heartbeat(
            self.workers,
            worker.name,
            runtime.scope,
            self._put_back_all_of,
            worker.notices.is_following_a_worker,
        )

    def put_back_overdue(self) -> None:
        """kombu looks only every 100 s, behind a lock of 5 minutes. It also trusts each worker's clock."""
        channel = self.own_channel()
        timeout = channel.visibility_timeout
        key = channel.global_keyprefix + channel.unacked_index_key  # kombu does not prefix this command
        if overdue := [tag.decode() for tag in channel.client.zrangebyscore(key, 0, time.time() - timeout)]:
            self.heartbeat.look()
            left = (tag for tag in overdue if not self._is_held_by_another(tag, timeout))
            self._put_back(list(islice(left, _AT_ONCE)))

    def _is_held_by_another(self, tag: str, timeout: float) -> bool:
        """This worker's own are overdue only if the reply to their fetch was lost."""
        holder = tag.partition("-")[0]
        return holder != self.name and self.heartbeat.is_at_work(holder, timeout)

    def _put_back_all_of(self, dead: str) -> bool:
        channel = self.own_channel()
        found = self.client.zscan_iter(
            channel.global_keyprefix + channel.unacked_index_key, f"{dead}-*", 1000
        )
        tags = [tag.decode() for tag, _ in found]
        # Each goes to the front of its queue, so the last one that was fetched goes first.
        self._put_back(sorted(tags, key=lambda tag: int(tag.rpartition("-")[2]), reverse=True))
        return True

    def _put_back(self, tags: list[str]) -> None:
        for tag in tags:
            try:
                self.own_channel().qos.restore_by_tag(tag)
            except ValueError as error:
                warn_rarely("Cannot put back a message that is not JSON", error)
