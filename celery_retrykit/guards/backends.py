"""Where the guards keep their state."""

from typing import Any, Protocol

from celery_retrykit.guards.breaker import Breaker
from celery_retrykit.guards.budget import Budget
from celery_retrykit.guards.concurrency import Concurrency
from celery_retrykit.guards.idempotency import Idempotency
from celery_retrykit.guards.local import LocalBreaker, LocalBudget, LocalIdempotency
from celery_retrykit.guards.script import Answer, Hold
from celery_retrykit.stores.redis_parking import RedisParking

_TICKS = 200


class Guard(Protocol):
    def call(self, op: str, id_: str, hold: Hold | None = None, **arguments: Any) -> Answer: ...


class RedisGuards:
    def __init__(self, parking: RedisParking, prefix: str) -> None:
        self.breaker = Breaker(parking, prefix)
        others = (kind(parking, prefix) for kind in (Budget, Concurrency, Idempotency))
        self.by_kind: dict[str, Guard] = {guard.kind: guard for guard in (self.breaker, *others)}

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


def local_guards() -> dict[str, Guard]:
    return {"breaker": LocalBreaker(), "budget": LocalBudget(), "idempotency": LocalIdempotency()}
