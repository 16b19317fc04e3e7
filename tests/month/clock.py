"""One moved clock for this process, the workers, PostgreSQL and Redis.

The servers' own clocks cannot be moved. So retrykit's SQL is given the process's time, its Lua adds the offset to
Redis's time, and each move shortens the lifetimes of the keys in Redis.
"""

import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import redis
import time_machine

from django_retrykit.stores import clock

OFFSET = "moved-by"
_TIME = "redis.call('TIME')"
_MOVED_TIME = f"(function(t) return {{t[1] + (redis.call('GET', '{OFFSET}') or 0), t[2]}} end)({_TIME})"
_MOVE = f"""
for _, key in ipairs(redis.call('KEYS', '*')) do
  local left = redis.call('PTTL', key)
  if left > 0 then redis.call('PEXPIRE', key, string.format('%.0f', left - 1000 * ARGV[1])) end
end
redis.call('INCRBY', '{OFFSET}', ARGV[1])
"""


class Clock:
    def __init__(self, client, traveller):
        self.client, self.traveller, self.offset = client, traveller, 0

    def move(self, seconds):
        self.client.eval(_MOVE, 0, seconds)
        self.follow()

    def follow(self):
        if (offset := int(self.client.get(OFFSET) or 0)) != self.offset:
            self.traveller.shift(offset - self.offset)
            self.offset = offset


@contextmanager
def movable_clock(url):
    register, client = redis.Redis.register_script, redis.Redis.from_url(url)
    replacements = {
        "register_script": lambda own, script: register(own, script.replace(_TIME, _MOVED_TIME)),
        "time": lambda own: divmod(int(time.time() * 1e6), 10**6),
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(redis.Redis, **replacements))
        stack.enter_context(patch.dict(clock._SQL, clear=True))
        moved = Clock(client, stack.enter_context(time_machine.travel(time.time())))
        moved.follow()
        yield moved
