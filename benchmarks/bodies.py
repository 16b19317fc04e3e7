"""The work of the benchmarks' tasks, which is the same under every library. It counts in Redis."""

import json
import os
import time

import redis

counters = redis.Redis.from_url(json.loads(os.environ["RETRYKIT_TEST_SITE"])["broker"])


def fail_then_succeed(retries: int, failures: int) -> None:
    if retries < failures:
        raise OSError("not yet")
    counters.incr("done")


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
