"""what one large backlog costs everything else"""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from uuid import uuid4

import psutil
from django.contrib.auth.models import User
from django.test import Client

from benchmarks.harness import OURS, plain_redis, say, site_for, spread
from celery_retrykit import force_breaker
from celery_retrykit.messages.compose import compose
from celery_retrykit.operations.controls import breakers
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.parking import to_parked
from django_retrykit.models import FailedJob
from tests.project import tasks
from tests.support import ledger, servers
from tests.support.needs import until
from tests.support.site import Site, sqlite

MANY, LARGE, LARGE_BYTES = 20_000, 30, 20 * 10**6
PAGES = "/admin/django_retrykit/failedjob/"


def park(site: Site, queue: str, due: float, count: int = 1, argument: str = "") -> None:
    job = to_parked(
        site.runtime, compose(tasks.play, "id", (argument,), {}, queue=queue), Wait(), is_indexed=False
    )
    for _ in range(count):
        site.runtime.parking[0].park(replace(job, key=uuid4().hex), due - time.time())


def lateness(site: Site, redis: servers.Redis, goes_on: Callable[[], object]) -> str:
    """Of jobs on another queue, one after the other, for as long as the backlog lasts."""
    late = []
    while not late or goes_on():
        park(site, "other", due := time.time() + 0.05)
        redis.client.brpop("other")
        late.append(1000 * (time.time() - due))
    return f"{spread(late, 0)} ms, over {len(late)} jobs"


def due_at_once(parking: str) -> None:
    with plain_redis() as redis, servers.PostgreSQL() as database:
        with site_for(OURS, redis, database=database.database(), retrykit={"PARKING": parking}) as site:
            park(site, "busy", 0, MANY)
            site.worker(loglevel="ERROR")
            late = lateness(site, redis, lambda: redis.client.llen("busy") < MANY)
            say(f"{MANY:,} due in {parking}: another queue is late by", late)


def released_by_a_breaker() -> None:
    with plain_redis() as redis, site_for(OURS, redis) as site:
        force_breaker("call", "open", "partner")
        site.worker(concurrency=2, loglevel="ERROR")
        for _ in range(MANY):
            site.app.send_task("call", ("partner",))
        until(lambda: site.runtime.redis_parking.count_held() == MANY, 600)
        force_breaker("call", "closed", "partner")
        late = lateness(site, redis, lambda: site.runtime.redis_parking.count() > 0)
        say(f"{MANY:,} released by a breaker: another queue is late by", late)


def large_jobs() -> None:
    with plain_redis() as redis, site_for(OURS, redis) as site:
        main = psutil.Process(site.worker(loglevel="ERROR").pid)
        park(site, "large", time.time() + 15, LARGE, "x" * LARGE_BYTES)
        redis.client.slowlog_reset()
        before = peak = main.memory_info().rss
        while redis.client.llen("large") < LARGE:
            peak = max(peak, main.memory_info().rss)
            time.sleep(0.005)
        longest = max(entry["duration"] for entry in redis.client.slowlog_get(128)) / 1000
        say(f"{LARGE} jobs of 20 MB due: the worker grows by", f"{(peak - before) / 10**6:.0f} MB")
        say(f"{LARGE} jobs of 20 MB due: the longest command", f"{longest:.0f} ms")


def timed(label: str, action: Callable[[], object]) -> None:
    times = []
    for _ in range(5):
        started = time.monotonic()
        assert action()
        times.append(1000 * (time.monotonic() - started))
    say(label, f"{spread(times, 0)} ms")


def reading() -> None:
    logging.disable(logging.ERROR)
    with plain_redis() as redis, site_for(OURS, redis, database=sqlite(ledger.folder())) as site:
        client = Client()
        client.force_login(User.objects.create_superuser("admin"))
        records = [{"id": number, "token": uuid4().hex} for number in range(18_000)]
        tasks.play.apply(("bench", ["giveup"], records))
        for number in range(MANY):
            force_breaker("bank", "open" if number % 100 == 0 else "closed", number)
        for label, page in {
            "the page of a job with 1 MB of tokens": f"{FailedJob.objects.get().pk}/change/",
            f"the overview, with {MANY:,} breakers": "overview/",
            f"the Breakers page, with {MANY:,}": "breakers/",
        }.items():
            timed(label, lambda page=page: client.get(PAGES + page).status_code == 200)
        timed("their counts, for the metrics", lambda: breakers.counts(site.runtime, ["bank"]))
    with plain_redis() as redis, site_for(OURS, redis) as site:
        tasks.play.apply(("bench", ["giveup"]), task_id="wanted")
        (row,) = site.rows()
        for number in range(MANY):
            site.runtime.failures.save(
                replace(row, job_id=f"j{number}", task_id=f"{number}", revision=0), b""
            )
        timed(f"one task id among {MANY:,} rows in Redis", lambda: site.rows("wanted"))
    logging.disable(logging.NOTSET)


def main() -> None:
    due_at_once("redis")
    due_at_once("database")
    released_by_a_breaker()
    large_jobs()
    reading()
