"""one dispatcher sending 10,000 due jobs to Redis, with other jobs parked for later"""

import time
from contextlib import ExitStack
from dataclasses import replace
from uuid import uuid4

from django.db import connection

from benchmarks.harness import OURS, plain_redis, say, site_for, spread
from celery_retrykit.background.duties import Background
from celery_retrykit.messages.compose import compose
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.redis.parking_scripts import LUA_PARKING
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.dispatcher import dispatch_due
from celery_retrykit.waiting.parking import park, to_parked
from celery_retrykit.worker.patches import speed_up_publishing
from tests.project import tasks
from tests.support import ledger, servers
from tests.support.site import Site, sqlite

DUE, LATER = 10_000, 1_000_000

FILL_REDIS = (
    LUA_PARKING + "for i = ARGV[1], ARGV[1] + 9999 do park(redis.sha1hex(i), ARGV[2], ARGV[3], 9000 + i) end"
)
FILL_TABLE = """
INSERT INTO django_retrykit_parkedjob ({key}, token, task_id, task_name, why, due, lease, format_version, message)
WITH RECURSIVE n(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i < 999)
SELECT {unique}, token, task_id, task_name, why, due + a.i * 1000 + b.i, lease, format_version, message
FROM django_retrykit_parkedjob, n a, n b
"""


def fill(site: Site, job: Parked) -> None:
    if not site.runtime.database:
        store = site.runtime.redis_parking
        for start in range(0, LATER, 10_000):
            site.runtime.redis.eval(
                FILL_REDIS, len(store.redis_keys), *store.redis_keys, start, store.label_of(job), job.message
            )
        return
    site.runtime.parking[0].park(job, 9000)
    number = "1000000 + a.i * 1000 + b.i"
    unique = f"CAST({number} AS TEXT)" if connection.vendor != "mysql" else number
    with connection.cursor() as cursor:
        cursor.execute(FILL_TABLE.format(key=connection.ops.quote_name("key"), unique=unique))
        cursor.execute(f"ANALYZE {'TABLE ' * (connection.vendor == 'mysql')}django_retrykit_parkedjob")


def rate(site: Site, job: Parked) -> float:
    store = site.runtime.parking[0]
    for _ in range(DUE):
        store.park(replace(job, key=uuid4().hex), 0)
    started = time.monotonic()
    while dispatch_due(site.runtime, store) == 0:
        pass
    seconds = time.monotonic() - started
    assert site.runtime.redis.llen(site.queue) == DUE
    site.runtime.redis.delete(site.queue)
    return DUE / seconds


def lateness_ms(site: Site, shortest: float) -> list[float]:
    """From each of 20 jobs' due time until it is on the broker, with the dispatcher otherwise idle."""
    background, late = Background(site.runtime), []
    background.start()
    for number in range(20):
        due = time.time() + shortest + number / 40
        park(site.runtime, site.runtime.parking[0], compose(tasks.play, str(uuid4()), (), {}), Wait(due))
        site.runtime.redis.brpop(site.queue)
        late.append(1000 * (time.time() - due))
    background.stop()
    return late


def main() -> None:
    for name in ("Redis", "SQLite", "PostgreSQL", "MariaDB"):
        with ExitStack() as stack:
            database = sqlite(ledger.folder()) if name == "SQLite" else None
            if name in ("PostgreSQL", "MariaDB"):
                database = stack.enter_context(getattr(servers, name)()).database()
            settings = {"PARKING": "database" if database else "redis"}
            redis = stack.enter_context(plain_redis())
            site = stack.enter_context(site_for(OURS, redis, database=database, retrykit=settings))
            speed_up_publishing(site.runtime)
            job = to_parked(site.runtime, compose(tasks.play, str(uuid4()), (), {}), Wait(), is_indexed=False)
            for shortest in (0.6, 0.05):
                say(
                    f"{name}: waits of {shortest} s and more are late by, in ms",
                    spread(lateness_ms(site, shortest), 0),
                )
            alone = spread([rate(site, job) for _ in range(3)], 0)
            fill(site, job)
            assert site.runtime.parking[0].count() >= LATER
            say(
                f"{name}: jobs a second",
                f"{alone}; beside a million, {spread([rate(site, job) for _ in range(3)], 0)}",
            )
