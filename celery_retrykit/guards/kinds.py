"""The list of guards, and their state in Redis or in one process."""

from typing import Any

from celery_retrykit.guards import lua
from celery_retrykit.guards.breaker import Breaker
from celery_retrykit.guards.budget import Budget
from celery_retrykit.guards.concurrency import Concurrency
from celery_retrykit.guards.guard import Guard
from celery_retrykit.guards.idempotency import Idempotency
from celery_retrykit.guards.rate import Rate
from celery_retrykit.guards.script import GuardState, Script, Step
from celery_retrykit.stores.redis.parking import RedisParking

#: In the order in which a job meets them.
KINDS: tuple[type[Guard[Any]], ...] = (Idempotency, Concurrency, Breaker, Budget, Rate)

_AT_ONCE = 200
#: The timer for a recheck of all guards. It is set a little ahead, so that many workers' requests make one.
_RECHECK, _RECHECK_IN = "recheck", 0.2


class RedisGuards:
    def __init__(self, parking: RedisParking, prefix: str) -> None:
        run = parking.client.register_script(lua.source({guard.kind: guard.lua for guard in KINDS}))
        self.by_kind = {guard.kind: Script(run, guard.kind, parking, prefix) for guard in KINDS}
        self.breaker = self.by_kind[Breaker.kind]

    def give_back(self, guard_id: str, key: str, is_dismissed: bool = False) -> tuple[str, ...]:
        """For a held job that will not come to its guard. Returns the keys of the jobs that are woken in its place.

        `is_dismissed` says that the job's policy no longer has that guard."""
        script = self._script_of(guard_id)
        return (
            script.call("dismiss" if is_dismissed else "give_back", guard_id, job=key).woken if script else ()
        )

    def call_off(self, receipt: str) -> bool:
        return self.breaker.call_off(receipt)

    def recheck_soon(self) -> None:
        """A limit may have changed, so each guard that holds jobs is to wake one and find out."""
        self.breaker.call("recheck_soon", _RECHECK, seconds=_RECHECK_IN)

    def tick(self, poll: float) -> float:
        """Let each guard whose timer has run out wake its jobs. Returns the seconds to the next, at most `poll`."""
        client, timers = self.breaker.client, self.breaker.timers
        if not (soonest := client.zrange(timers, 0, _AT_ONCE - 1, withscores=True)):
            return poll
        seconds, micros = client.time()
        waits = {id_.decode(): at - seconds - micros / 1e6 for id_, at in soonest}
        due = [id_ for id_, wait in waits.items() if wait <= 0]
        if _RECHECK in due and client.zrem(timers, _RECHECK):
            self._tell_each("recheck", self.breaker.parking.holders(""))
        self._tell_each("tick", due)
        return float(min(max(min(waits.values()), 0), poll))

    def _tell_each(self, op: str, ids: list[str]) -> None:
        """Leaves out the ids that are not a guard's."""
        steps = [Step(script, op, id_, {}) for id_ in ids if (script := self._script_of(id_))]
        for start in range(0, len(steps), _AT_ONCE):
            self.breaker.take(steps[start : start + _AT_ONCE])

    def _script_of(self, guard_id: str) -> Script | None:
        return self.by_kind.get(guard_id.partition(":")[0])


def local_guards() -> dict[str, GuardState]:
    return {guard.kind: guard.local_state() for guard in KINDS if guard.local_state}
