"""The keys of unique jobs in Redis, for a project without the Django app."""

import json
import math
import time
from collections.abc import Callable, Sequence

from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.redis_parking import RedisParking
from celery_retrykit.stores.redis_parking_scripts import LUA_PARKING
from celery_retrykit.stores.unique import UNIQUE_FORMAT, Holder

_HOLDER = """
local unique = KEYS[#KEYS]
local holder = cjson.decode(redis.call('GET', unique) or '{"job": "", "token": ""}')
"""
_TAKE = (
    LUA_PARKING
    + _HOLDER
    + """
local old_job, old_token, new_job, value, ttl_ms, key, label, message, wait, about = unpack(ARGV)
if holder.job ~= old_job or holder.token ~= old_token then return 0 end
if old_job == new_job and not (current(key, old_token) and redis.call('ZSCORE', due, key)) then return 0 end
if key then park(key, label, message, wait, about) end
redis.call('SET', unique, value, 'PX', ttl_ms)
return 1
"""
)
_FREE = _HOLDER + "if holder.job == ARGV[1] then redis.call('DEL', unique) end"
_LEASE = 5.0


class RedisUniqueKeys:
    def __init__(self, parking: RedisParking, prefix: str) -> None:
        self.parking, self.prefix = parking, f"{prefix}:unique:"
        self._take, self._free = map(parking.client.register_script, (_TAKE, _FREE))

    def holder(self, key: str) -> Holder | None:
        found = self.parking.client.get(self.prefix + key)
        return Holder(*map(json.loads(found).get, Holder._fields)) if found else None

    def take(
        self, key: str, old: Holder | None, new: Holder, ttl: float, job: Parked | None, wait: float
    ) -> bool:
        old, value = old or Holder("", ""), json.dumps({"v": UNIQUE_FORMAT, **new._asdict()})
        parked = (
            (job.key, self.parking.label_of(job), job.message, wait, self.parking.about_of(job))
            if job
            else ()
        )
        arguments = [old.job, old.token, new.job, value, math.ceil(ttl * 1000), *parked]
        return bool(self._take([*self.parking.redis_keys, self.prefix + key], arguments))

    def free(self, key: str, job: str) -> None:
        self._free([self.prefix + key], [job])

    def hand_over(self, jobs: Sequence[Parked], publish: Callable[[], int]) -> None:
        """As the outbox's. Redis has no transaction to join, so these come one at a time."""
        # Should this process die, a dispatcher takes the job as the lease ends, which must not be before its ETA.
        if all(
            self.parking.claim(job.key, max((job.unsent_since or 0) - time.time(), _LEASE)) for job in jobs
        ):
            self.parking.remove(jobs[: (sent := publish())])
            for job in jobs[sent:]:
                self.parking.release([job], (job.unsent_since or 0) - time.time())
