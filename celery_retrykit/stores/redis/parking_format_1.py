"""Converting the jobs that were parked in Redis in format 1, in place.

That format listed the lanes in `parked:lanes`, where each pause had a lane too, and the guards' jobs in `parked:held`.
Each guard had its own queue. An entry leaves the two sets once its job is converted, so this can be interrupted.
"""

import json
import math
from collections.abc import Callable

from celery_retrykit.stores.redis.parked_search import PAGE, RedisParkedSearch
from celery_retrykit.stores.redis.parking_scripts import LUA_PARKING, TIME_WIDTH
from celery_retrykit.stores.waits import PAUSE_IN_FORMAT_1, WaitKind

_LANE = 8
# For each job: its key and token, and any holder, place and new due time.
_CONVERT = (
    LUA_PARKING
    + """
for i = 1, #ARGV, 5 do
  local key, token, holder, place, new_due = unpack(ARGV, i, i + 4)
  if current(key, token) and not redis.call('HGET', hold_of, key) then
    local at = redis.call('ZSCORE', due, key)
    if at then wait_until(key, seconds(new_due ~= '' and new_due or at)) end
    if holder ~= '' then hold(key, holder, place) end
  end
end
"""
)


def convert_some(store: RedisParkedSearch, pause_holder: Callable[[str, str], str]) -> bool:
    """False if none was left."""
    return _convert_guards(store) or _convert_lanes(store, pause_holder)


def _convert_guards(store: RedisParkedSearch) -> bool:
    client, old_set = store.client, f"{store.prefix}:parked:held"
    if not (keys := client.zrange(old_set, 0, PAGE - 1)):
        return False
    changes: list[object] = []
    for key, label in zip(keys, client.hmget(store.key_of["labels"], keys), strict=True):
        job = store.job_from(key, 0, label or b"")
        if job.kind == WaitKind.GUARD and (guard := json.loads(label[len(job.token) :]).get("guard")):
            place = client.zscore(f"{store.prefix}:guard:1:{guard}:queue", key) or job.since or 0
            changes += key, job.token, guard, place, ""
    store.run(_CONVERT, *changes)
    client.zrem(old_set, *keys)
    return True


def _convert_lanes(store: RedisParkedSearch, pause_holder: Callable[[str, str], str]) -> bool:
    client, old_set = store.client, f"{store.prefix}:parked:lanes"
    if not (entries := client.zrange(old_set, 0, PAGE - 1)):
        return False
    keys, changes = [entry[_LANE + TIME_WIDTH :] for entry in entries], list[object]()
    for entry, key, label in zip(entries, keys, client.hmget(store.key_of["labels"], keys), strict=True):
        job = store.job_from(key, due := float(entry[_LANE : _LANE + TIME_WIDTH]), label or b"")
        if job.due == math.inf:
            changes += key, job.token, pause_holder(job.lane, job.environment), due - PAUSE_IN_FORMAT_1, "inf"
        else:
            changes += key, job.token, "", "", ""
    store.run(_CONVERT, *changes)
    client.zrem(old_set, *entries)
    return True
