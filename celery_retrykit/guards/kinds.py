"""The list of guards, and their state in Redis or in one process."""

from typing import Any

from celery_retrykit.guards import lua
from celery_retrykit.guards.breaker import Breaker
from celery_retrykit.guards.budget import Budget
from celery_retrykit.guards.concurrency import Concurrency
from celery_retrykit.guards.guard import Guard
from celery_retrykit.guards.idempotency import Idempotency
from celery_retrykit.guards.rate import Rate
from celery_retrykit.guards.script import GuardState, Script
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.redis_parking import RedisParking

#: In the order in which a job meets them.
KINDS: tuple[type[Guard[Any]], ...] = (Idempotency, Concurrency, Breaker, Budget, Rate)

_TICKS = 200


class RedisGuards:
    def __init__(self, parking: RedisParking, prefix: str) -> None:
        run = parking.client.register_script(lua.source({guard.kind: guard.lua for guard in KINDS}))
        self.by_kind = {guard.kind: Script(run, guard.kind, parking, prefix, guard.timers) for guard in KINDS}
        self.breaker = self.by_kind[Breaker.kind]

    def withdraw(self, job: Parked) -> None:
        """Take a job out of the queue of the guard that holds it, if one does."""
        if script := self.by_kind.get(job.guard.partition(":")[0]):
            script.call("withdraw", job.guard, job=job.key)

    def tick(self, poll: float) -> float:
        """Let each guard whose timer has run out wake its jobs. Returns the seconds to the next, at most `poll`."""
        pipeline = self.breaker.client.pipeline(transaction=False)
        for timers in {script.timers for script in self.by_kind.values()}:
            pipeline.zrange(timers, 0, _TICKS - 1, withscores=True)
        if not (soonest := [each for page in pipeline.execute() for each in page]):
            return poll
        seconds, micros = self.breaker.client.time()
        waits = {id_.decode(): at - seconds - micros / 1e6 for id_, at in soonest}
        for id_ in (id_ for id_, wait in waits.items() if wait <= 0):
            self.by_kind[id_.partition(":")[0]].call("tick", id_)
        return float(min(max(min(waits.values()), 0), poll))


def local_guards() -> dict[str, GuardState]:
    return {guard.kind: guard.local_state() for guard in KINDS if guard.local_state}
