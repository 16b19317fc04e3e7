"""The list of guards, and their state in Redis or in one process."""

from typing import Any

from celery_retrykit.guards.breaker import Breaker
from celery_retrykit.guards.budget import Budget
from celery_retrykit.guards.concurrency import Concurrency
from celery_retrykit.guards.guard import Guard
from celery_retrykit.guards.idempotency import Idempotency
from celery_retrykit.guards.script import GuardState, Script
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.redis_parking import RedisParking

#: In the order in which a job meets them.
KINDS: tuple[type[Guard[Any]], ...] = (Idempotency, Concurrency, Breaker, Budget)

_TICKS = 200


class RedisGuards:
    def __init__(self, parking: RedisParking, prefix: str) -> None:
        self.by_kind = {guard.kind: Script(guard.lua, parking, prefix) for guard in KINDS}
        self.breaker = self.by_kind[Breaker.kind]

    def withdraw(self, job: Parked) -> None:
        """Take a job out of the queue of the guard that holds it, if one does."""
        if script := self.by_kind.get(job.guard.partition(":")[0]):
            script.call("withdraw", job.guard, job=job.key)

    def tick(self) -> bool:
        """Let each guard whose timer has run out wake its jobs. True if there may be more of them."""
        client, timers = self.breaker.client, self.breaker.timers
        if not (soonest := client.zrange(timers, 0, _TICKS - 1, withscores=True)):
            return False
        seconds, micros = client.time()
        due = [id_.decode() for id_, at in soonest if at <= seconds + micros / 1e6]
        for id_ in due:
            self.by_kind[id_.partition(":")[0]].call("tick", id_)
        return len(due) == _TICKS


def local_guards() -> dict[str, GuardState]:
    return {guard.kind: guard.local_state() for guard in KINDS if guard.local_state}
