"""what tracking costs a sender and the database, its table in a soak, and the return of jobs after a wipe"""

import time
from uuid import uuid4

from django.db import connection

from benchmarks.cpu import by_name, cost, tell_the_sender
from benchmarks.harness import OURS, large_databases, plain_redis, say, site_for, spread
from celery_retrykit.jobs import tracking
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.sequence import as_header, sequence_after
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.parking import park
from django_retrykit.models import TrackedJob
from tests.project import tasks
from tests.support import servers
from tests.support.needs import until
from tests.support.site import Site

SENDS, ROUNDS, WAITING = 10_000, 5, 100_000
SOAK_FOR, SOAK_PACE = 160, 200


def statements() -> int:
    """All that the server has run. PostgreSQL counts transactions, and each of these statements is one."""
    with connection.cursor() as cursor:
        if connection.vendor == "mysql":
            cursor.execute("SHOW GLOBAL STATUS LIKE 'Questions'")
            return int(cursor.fetchone()[1])
        time.sleep(1.2)  # a session publishes its counts once a second
        cursor.execute("SELECT xact_commit FROM pg_stat_database WHERE datname = current_database()")
        return int(cursor.fetchone()[0])


def write_all(site: Site) -> None:
    if buffer := tracking.buffer_of(site.runtime):
        buffer.write(site.runtime.database.tracked)


def sending(server: servers.Server) -> None:
    """A loop's time includes the writing of its last records."""
    seconds: dict[bool, list[float]] = {True: [], False: []}
    counts, database = [], server.database()
    with plain_redis() as redis:
        for is_tracked in [True, False] * ROUNDS:
            with site_for(OURS, redis, database=database, retrykit={"TRACK": is_tracked}) as site:
                before, began = statements(), time.perf_counter()
                for number in range(SENDS):
                    tasks.play.delay("key", [], order_id=number)
                write_all(site)
                seconds[is_tracked].append(time.perf_counter() - began)
                counts += [(statements() - before) / SENDS] if is_tracked else []
    ratios = [tracked / stock for tracked, stock in zip(seconds[True], seconds[False], strict=True)]
    say(f"  {SENDS:,} sends, tracked and not", f"{spread(seconds[True])} and {spread(seconds[False])} s")
    say("  the ratio; statements a send", f"{spread(ratios)}; {spread(counts, 3)}")


def working(server: servers.Server) -> None:
    with plain_redis() as redis, site_for(OURS, redis, database=server.database()) as site:
        tell_the_sender(site)
        worker, before = site.worker(concurrency=2, loglevel="WARNING"), statements()
        cost(redis, worker, by_name(site, "work"), SENDS, 0)
        say(
            "  statements a job, with the sender's and the leader's", f"{(statements() - before) / SENDS:.3f}"
        )


def soak(server: servers.Server) -> None:
    options = {"retrykit": {"HISTORY": "10s"}, "include": ["benchmarks.short_history"]}
    with plain_redis() as redis, site_for(OURS, redis, database=server.database(), **options) as site:
        site.worker(concurrency=2, loglevel="ERROR")
        began, sizes = time.monotonic(), []
        for second in range(1, SOAK_FOR + 1):
            for _ in range(SOAK_PACE):
                site.app.send_task("work", (0,))
            time.sleep(max(began + second - time.monotonic(), 0))
            sizes.append(TrackedJob.objects.count())
        peaks = ", ".join(f"{max(sizes[start : start + 40]):,}" for start in range(0, SOAK_FOR, 40))
        say(f"  {SOAK_FOR * SOAK_PACE:,} jobs: the most records in each 40 s", peaks)


def wipe(server: servers.Server) -> None:
    with plain_redis() as redis, site_for(OURS, redis, database=server.database()) as site:
        site.worker(loglevel="ERROR")
        store, wait = site.runtime.redis_parking, Wait(time.time() + 3000)
        for number in range(WAITING):
            envelope = compose(tasks.play, uuid4().hex, ("key", []), {"order_id": number})
            header = as_header(sequence_after(0), may_repeat=True)
            park(site.runtime, store, envelope.with_headers(envelope.header(), **header), wait)
        write_all(site)
        assert TrackedJob.objects.filter(state="waiting").count() == WAITING
        redis.client.flushall()
        began = time.monotonic()
        until(lambda: time.sleep(0.5) or store.count() == WAITING, 900)
        say(f"  {WAITING:,} waiting jobs are back after a wipe in", f"{time.monotonic() - began:.0f} s")


def main() -> None:
    for server in large_databases():
        with server:
            print(f"{type(server).__name__}:")
            for part in (sending, working, soak, wipe):
                part(server)
