"""The work of the benchmarks' tasks, which is the same under every library. It counts in Redis."""

import json
import os
import time
import urllib.error
from email.message import Message

import redis

counters = redis.Redis.from_url(json.loads(os.environ["RETRYKIT_TEST_SITE"])["broker"])


def fail_then_succeed(retries: int, failures: int) -> None:
    if retries < failures:
        raise OSError("not yet")
    counters.incr("done")


def count_results(results: list[None]) -> None:
    counters.set("total", len(results))


def fail() -> None:
    raise OSError("down")


def fail_and_count() -> None:
    counters.incr("done")
    raise OSError("later")


def note_start() -> None:
    counters.set("started", time.time())


def call_partner(partner: str) -> None:
    if counters.exists(f"down:{partner}"):
        counters.incr("refused")
        raise OSError("down")
    counters.pipeline().incr("done").incr(f"done:{partner}").execute()


def occupy(seconds: float) -> None:
    started = time.time()
    time.sleep(seconds)
    counters.pipeline().rpush("spans", json.dumps([started, time.time()])).incr("done").execute()


# As a partner counts: by the times at which it got the calls.
_within_quota = counters.register_script("""
local clock = redis.call('TIME')
local now, quota = clock[1] + clock[2] / 1000000, tonumber(ARGV[1])
local oldest = redis.call('LINDEX', KEYS[1], quota - 1)
if oldest and now - oldest < 1 then return redis.call('INCR', 'refused') and 0 end
redis.call('LPUSH', KEYS[1], string.format('%.6f', now))
redis.call('LTRIM', KEYS[1], 0, quota - 1)
redis.call('RPUSH', 'calls', string.format('%.6f', now))
return redis.call('INCR', 'done')
""")


def call_within_quota(partner: str, quota: int) -> None:
    if not _within_quota([f"quota:{quota}:{partner}"], [quota]):
        raise urllib.error.HTTPError("", 429, "Too Many Requests", Message(), None)
