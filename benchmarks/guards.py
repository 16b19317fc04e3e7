"""outages and limits, with two workers"""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import Context
from itertools import accumulate
from typing import Any

from benchmarks.harness import OURS, STOCK, plain_redis, say, site_for, spread
from celery_retrykit import Retrier
from tests.support.needs import until
from tests.support.servers import Redis
from tests.support.site import Site

OUTAGE = 10


class Stage:
    def __init__(self, site: Site, redis: Redis) -> None:
        self.site, self.redis = site, redis.client

    def reset(self) -> None:
        self.redis.delete(
            "done", "refused", "exhausted", "spans", *self.redis.keys("do*:*"), *self.redis.keys("*:guard:*")
        )

    def count(self, *names: str) -> int:
        return sum(int(value or 0) for value in self.redis.mget(names))

    def send(self, name: str, *args: Any) -> None:
        self.site.app.send_task(name, args)

    def storm(self, jobs: int) -> str:
        self.reset()
        self.redis.set("down:a", 1)
        returns = time.time() + OUTAGE
        self.redis.pexpireat("down:a", int(returns * 1000))
        for _ in range(jobs):
            self.send("call", "a")
        until(lambda: self.count("done", "exhausted") >= jobs, 300)
        late = max(time.time() - returns, 0)
        calls, exhausted = self.count("refused"), self.count("exhausted")
        return f"{calls:,} calls while down, {exhausted:,} exhausted, over {late:.1f} s after its return"

    def other_partner(self, down: bool) -> float:
        """The seconds that 500 jobs for one partner take, mixed with 500 for another."""
        self.reset()
        if down:
            self.redis.set("down:a", 1)
        started = time.monotonic()
        for _ in range(500):
            self.send("call", "a")
            self.send("call", "b")
        until(lambda: self.count("done:b") >= 500, 300)
        seconds = time.monotonic() - started
        self.redis.delete("down:a")
        until(lambda: self.count("done", "exhausted") >= 1000, 300)
        return seconds

    def limited(self) -> str:
        self.reset()
        for _ in range(60):
            self.send("occupy", 0.4)
        until(lambda: self.count("done") >= 60, 300)
        spans = [json.loads(span) for span in self.redis.lrange("spans", 0, -1)]
        moments = sorted((at, change) for span in spans for at, change in zip(span, (1, -1), strict=True))
        use = sum(end - start for start, end in spans) / (3 * (moments[-1][0] - moments[0][0]))
        return f"at most {max(accumulate(change for _, change in moments))} at once; {use:.0%} of 3 permits in use"

    def duplicates(self, task: str) -> str:
        self.reset()
        for key in range(1000):
            for _ in range(5):
                self.send(task, -key)
        parked = self.site.runtime.parking[0]
        until(
            lambda: not (self.redis.llen(self.site.queue) or self.redis.hlen("unacked") or parked.count()),
            300,
        )
        return f"{self.count('done'):,} runs"


@contextmanager
def stage_for(module: str, *more: str) -> Iterator[Stage]:
    with plain_redis() as redis, site_for(module, redis, include=more) as site:
        for _ in range(2):
            site.worker(concurrency=4, loglevel="CRITICAL")
        yield Stage(site, redis)


def nested(budgets: bool) -> float:
    """The calls that reach the last of three services for each request, at 100 requests a second for 12 s."""
    first, second, third = (
        Retrier({"max_attempts": 4, "backoff": 0, "budget": budgets and {"name": name}}) for name in "abc"
    )
    calls, requests, started = [], 1200, time.monotonic()

    def down() -> None:
        calls.append(1)
        raise OSError

    def apart(retrier: Retrier, *rest: Any) -> None:
        """In an empty context, as a service of its own is: it cannot see its caller's budget."""
        Context().run(retrier.call, *rest)

    for number in range(requests):
        time.sleep(max(started + number / 100 - time.monotonic(), 0))
        with suppress(OSError):
            apart(first, apart, second, apart, third, down)
    return len(calls) / requests


def main() -> None:
    for name, module in (("retrykit", OURS), ("stock", STOCK)):
        with stage_for(module) as stage:
            for jobs in (500, 5000):
                say(f"{name}: {jobs:,} jobs, down for {OUTAGE} s", stage.storm(jobs))
            ratios = [stage.other_partner(True) / stage.other_partner(False) for _ in range(3)]
            say(f"{name}: the other partner's time, down / up", spread(ratios))
            say(f"{name}: 60 jobs of 0.4 s on 8 processes", stage.limited())
            say(
                f"{name}: 1,000 jobs sent five times",
                stage.duplicates("work.once" if module == OURS else "work"),
            )
    logging.getLogger("celery_retrykit").setLevel(logging.CRITICAL)
    with plain_redis() as redis, site_for(OURS, redis):
        say(
            "three nested levels: calls for each request",
            f"{nested(True):.2f} with budgets, {nested(False):.0f} without",
        )
