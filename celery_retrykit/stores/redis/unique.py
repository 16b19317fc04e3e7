"""The keys of unique jobs in Redis, for a project without the Django app."""

import json
import math
from collections.abc import Callable, Sequence

from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.redis.parking import RedisParking
from celery_retrykit.stores.redis.parking_scripts import LUA_PARKING
from celery_retrykit.stores.unique import UNIQUE_FORMAT, Holder

_HOLDER = f"""
local unique = KEYS[#KEYS]
local holder = cjson.decode(redis.call('GET', unique) or '{{"job": ""}}')
local function save(...)
  holder.v = {UNIQUE_FORMAT}
  redis.call('SET', unique, cjson.encode(holder), ...)
end
"""
_TAKE = (
    LUA_PARKING
    + _HOLDER
    + """
local old_job, job, task_id, token, ttl_ms, key = unpack(ARGV)
if holder.job ~= old_job then return 0 end
if old_job == job and not (current(key, holder.token) and redis.call('ZSCORE', due, key)) then return 0 end
if key then park(unpack(ARGV, 6)) end
holder.job, holder.task_id, holder.token = job, task_id, token
save('PX', ttl_ms)
return 1
"""
)
_BEGIN_ATTEMPT = (
    _HOLDER
    + """
if holder.running then return holder.running == ARGV[1] end
if holder.job ~= '' then
  holder.running = ARGV[1]
  save('KEEPTTL')
end
return true
"""
)
_IF_RUNNING = "if holder.running == ARGV[1] then holder.running = nil; save('KEEPTTL') end"
_END_ATTEMPT = _HOLDER + _IF_RUNNING
_FREE = _HOLDER + "if holder.job == ARGV[1] then return redis.call('DEL', unique) end " + _IF_RUNNING
_LEASE = 5.0


class RedisUniqueKeys:
    def __init__(self, parking: RedisParking, prefix: str) -> None:
        self.parking, self.prefix = parking, f"{prefix}:unique:"
        self._take, self._begin_attempt, self._end_attempt, self._free = map(
            parking.client.register_script, (_TAKE, _BEGIN_ATTEMPT, _END_ATTEMPT, _FREE)
        )

    def holder(self, key: str) -> Holder | None:
        found = self.parking.client.get(self.prefix + key)
        return Holder(*map(json.loads(found).get, Holder._fields)) if found else None

    def take(
        self, key: str, old: Holder | None, new: Holder, ttl: float, job: Parked | None, wait: float
    ) -> bool:
        parked = (
            (job.key, self.parking.label_of(job), job.message, wait, self.parking.about_of(job))
            if job
            else ()
        )
        arguments = [old.job if old else "", new.job, new.task_id, new.token, math.ceil(ttl * 1000), *parked]
        return bool(self._take([*self.parking.redis_keys, self.prefix + key], arguments))

    def take_out(self, jobs: Sequence[Parked], send: Callable[[], int]) -> None:
        # Should this process die, a dispatcher takes the job as the lease ends, which must not be before its ETA.
        if all(self.parking.claim(job.key, max(job.seconds_left, _LEASE)) for job in jobs):
            self.parking.remove(jobs[: (sent := send())])
            for job in jobs[sent:]:
                self.parking.release([job], job.seconds_left)

    def begin_attempt(self, key: str, job: str) -> bool:
        return bool(self._begin_attempt([self.prefix + key], [job]))

    def end_attempt(self, key: str, job: str) -> None:
        self._end_attempt([self.prefix + key], [job])

    def free(self, key: str, job: str) -> None:
        self._free([self.prefix + key], [job])
