"""Start marks in Redis.

A mark's key holds the text "<format> <state> <token>". While it runs, its message is in a hash of its worker's.
"""

import math
from collections.abc import Sequence
from itertools import islice

from celery_retrykit.stores.redis.client import Client
from celery_retrykit.stores.redis.workers import RedisWorkers
from celery_retrykit.stores.starts import (
    KEEP_IF_UNSURE,
    START_FORMAT,
    MarkState,
    StartMark,
    TakenBack,
    Unacked,
)

_ENDED, _CRASHED = (f"{START_FORMAT} {state} " for state in (MarkState.ENDED, MarkState.CRASHED))
_IS_TAKEN_BACK = -1

# Each script's first write is a removal. A full Redis then lets it go on, so that its workers can still empty it.
# The keys are the mark, the worker's hash and the list of workers, and then any keys of an Unacked.
_BEGIN = f"""
local found = redis.call('GET', KEYS[1])
if found == ARGV[1] then return 1 end
if KEYS[4] then
  if redis.call('HDEL', KEYS[4], ARGV[5]) == 0 and redis.call('EXISTS', KEYS[6]) == 1 then
    return {_IS_TAKEN_BACK}
  end
  redis.call('ZREM', KEYS[5], ARGV[5])
end
if found then return 0 end
redis.call('DEL', KEYS[1])
redis.call('SET', KEYS[1], ARGV[1])
redis.call('HSET', KEYS[2], ARGV[2], ARGV[3])
redis.call('HSETNX', KEYS[3], ARGV[4], 0)
return 1
"""
# The keys are the worker's hash and the marks. The arguments are the seconds to keep them for, and their fields.
_CLOSE = f"""
local crashed = {{}}
for i = 2, #KEYS do
  if redis.call('HDEL', KEYS[1], ARGV[i]) == 0 and redis.call('GET', KEYS[i]) == '{_CRASHED}' then
    crashed[#crashed + 1] = ARGV[i]
  elseif ARGV[1] == '0' then
    redis.call('DEL', KEYS[i])
  else
    redis.call('SET', KEYS[i], '{_ENDED}', 'EX', ARGV[1])
  end
end
return crashed
"""
_CRASH = f"""
if redis.call('HDEL', KEYS[2], ARGV[1]) == 1 then redis.call('SET', KEYS[1], '{_CRASHED}', 'EX', ARGV[2]) end
return redis.call('GET', KEYS[1]) == '{_CRASHED}' and 1 or 0
"""


class RedisStarts:
    def __init__(self, client: Client, prefix: str) -> None:
        self.client, self.prefix = client, f"{prefix}:start:"
        self.workers = RedisWorkers(client, f"{prefix}:workers")
        self._begin, self._close, self._crash = map(client.register_script, (_BEGIN, _CLOSE, _CRASH))

    def ping(self) -> None:
        self.client.ping()

    def begin(self, mark: StartMark, unacked: Unacked | None = None) -> bool:
        """With `unacked`, the message is acknowledged in the same step. Raises TakenBack if it is too late for that."""
        keys = [self.prefix + mark.key, self.workers.key_of(mark.worker), self.workers.key]
        args = [f"{START_FORMAT} {MarkState.RUNNING} {mark.token}", mark.key, mark.message, mark.worker]
        if unacked:
            keys += [unacked.messages_key, unacked.index_key, unacked.connected_key]
            args.append(unacked.tag)
        if (answer := self._begin(keys, args)) == _IS_TAKEN_BACK:
            raise TakenBack
        return bool(answer)

    def has(self, key: str) -> bool:
        return bool(self.client.exists(self.prefix + key))

    def end(self, key: str, worker: str) -> None:
        self.close([key], worker, KEEP_IF_UNSURE)

    def close(self, keys: Sequence[str], worker: str, keep_for: float) -> set[str]:
        names = [self.workers.key_of(worker), *(self.prefix + key for key in keys)]
        return {key.decode() for key in self._close(names, [math.ceil(keep_for), *keys])}

    def crash(self, mark: StartMark) -> bool:
        keys = [self.prefix + mark.key, self.workers.key_of(mark.worker)]
        return bool(self._crash(keys, [mark.key, math.ceil(KEEP_IF_UNSURE)]))

    def running(self, worker: str, limit: int) -> list[StartMark]:
        found = islice(self.client.hscan_iter(self.workers.key_of(worker), count=limit), limit)
        return [StartMark(key.decode(), worker, message=message) for key, message in dict(found).items()]
