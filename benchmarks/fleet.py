"""30 workers of one process, with PROTECT, tracking, PostgreSQL and Redis: idle, busy, and through failures"""

import time
from collections import Counter
from collections.abc import Callable
from itertools import pairwise

from django.db import connection

from benchmarks.harness import OURS, cpu_seconds, say, server_cpu, site_for, spread
from benchmarks.outbox import nothing
from celery_retrykit import pause, resume, waiting_jobs
from celery_retrykit.messages.compose import compose
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.parking import park
from django_retrykit.models import FailedJob
from tests.project.app import READY
from tests.support import idle_cost, servers
from tests.support.needs import until
from tests.support.site import Process, Site

WORKERS, WATCHED_FOR, PACE, DOWN_FOR = 30, 20, 100, 5
LEADS = "is now the leader"


class Fleet:
    def __init__(self, site: Site, redis: servers.Redis, database: servers.PostgreSQL) -> None:
        self.site, self.redis, self.database = site, redis, database
        self.workers: list[Process] = [site.worker().wait_for(LEADS)]
        self.sent = 0
        while len(self.workers) < WORKERS:
            some = [site.worker(wait=False) for _ in range(min(4, WORKERS - len(self.workers)))]
            self.workers += [worker.wait_for(READY) for worker in some]
        time.sleep(10)  # until the connections of their start are closed

    def idle(self) -> None:
        self.shares_of_a_core("Idle", lambda: time.sleep(WATCHED_FOR))
        idle_cost.log_statements(self.database)
        leader, *others = idle_cost.measure(self.workers, self.redis, self.database, WATCHED_FOR)
        self.database.execute("ALTER SYSTEM RESET log_statement")
        self.database.execute("SELECT pg_reload_conf()")
        for name, own, values in zip(leader._fields, leader, zip(*others, strict=True), strict=True):
            say(f"  {name.replace('_', ' ')}: a follower; the leader", f"{spread(values, 1)}; {own:.1f}")

    def shares_of_a_core(self, label: str, meanwhile: Callable[[], object]) -> None:
        def used() -> list[float]:
            return [*map(server_cpu, (self.redis, self.database)), *map(cpu_seconds, self.workers)]

        before, began = used(), time.monotonic()
        meanwhile()
        redis, database, leader, *others = (
            100 * (new - old) / (time.monotonic() - began) for old, new in zip(before, used(), strict=True)
        )
        say(
            f"{label}, % of a core: Redis; PostgreSQL; the leader; a follower",
            f"{redis:.1f}; {database:.1f}; {leader:.1f}; {spread(others)}",
        )

    def promptness(self) -> None:
        """Each worker writes the time at which it has learnt of a pause, since this process cannot see that."""
        delays = []
        for number in range(10):
            self.redis.client.delete("paused")
            began = time.time()
            pause(f"nothing{number}")
            until(lambda: time.sleep(0.2) or self.redis.client.llen("paused") >= len(self.workers))
            delays.append(max(map(float, self.redis.client.lrange("paused", 0, -1))) - began)
            resume(f"nothing{number}")
            time.sleep(1 + number / 10)
        say("A pause reaches the last worker after", f"{spread(delays)} s")
        late, runtime = [], self.site.runtime
        task = self.site.app.task(name="fresh", shared=False)(nothing)
        for number in range(10):
            self.redis.client.delete("started")
            due = time.time() + 0.6 + number / 20
            park(runtime, runtime.redis_parking, compose(task, f"due{number}", (), {}), Wait(due))
            time.sleep(due + 0.2 - time.time())
            late.append(1000 * (float(until(lambda: self.redis.client.get("started"))) - due))
        say("A parked job starts, after it is due", f"{spread(late, 0)} ms")

    def send_for(self, seconds: int) -> None:
        """One job in ten fails once."""
        began = time.monotonic()
        for number in range(seconds * PACE):
            self.site.app.send_task("work", (int(number % 10 == 0),))
            self.sent += 1
            time.sleep(max(began + number / PACE - time.monotonic(), 0))

    def settle(self) -> str:
        until(lambda: time.sleep(0.2) or int(self.redis.client.get("done") or 0) >= self.sent, 120)
        connection.close()
        runs, rows = (
            int(self.redis.client.get("done")),
            Counter(FailedJob.objects.values_list("reason", flat=True)),
        )
        return f"{runs:,} runs of {self.sent:,} jobs, {len(list(waiting_jobs()))} waiting, rows: {dict(rows)}"

    def busy(self) -> None:
        self.shares_of_a_core(f"At {PACE} jobs a second", lambda: self.send_for(WATCHED_FOR))
        say("  connections to PostgreSQL", self.sessions("numbackends"))

    def death_of_the_leader(self) -> None:
        self.workers.pop(0).kill()
        began = time.monotonic()
        while not any(LEADS in worker.log() for worker in self.workers):
            self.send_for(1)
        say("The leader is killed; another leads within", f"{time.monotonic() - began:.0f} s")
        say("  in all", self.settle())

    def sessions(self, column: str) -> int:
        with connection.cursor() as cursor:
            cursor.execute(f"SELECT {column} FROM pg_stat_database WHERE datname = current_database()")
            return int(cursor.fetchone()[0])

    def restart(self, server: servers.Server, counts: Callable[[], tuple[int, int]]) -> None:
        """`counts` gives the server's connections so far, and its commands or transactions."""
        self.send_for(2)
        server.stop()
        time.sleep(DOWN_FOR)
        server.start()
        connection.close()
        samples = [counts()]
        for _ in range(20):
            time.sleep(1)
            samples.append(counts())
        made, asked = ([new[n] - old[n] for old, new in pairwise(samples)] for n in (0, 1))
        name = type(server).__name__
        say(f"{name} restarts; its busiest second: connections; calls", f"{max(made)}; {max(asked):,}")
        say(
            "  connections made in 20 s; calls in the last 5 s, a second",
            f"{sum(made)}; {sum(asked[-5:]) // 5}",
        )
        self.send_for(2)
        say("  in all", self.settle())

    def redis_counts(self) -> tuple[int, int]:
        info = self.redis.client.info("stats")
        return info["total_connections_received"], info["total_commands_processed"]


def main() -> None:
    options = {"retrykit": {"PROTECT": True}, "include": ["benchmarks.notes_pauses"]}
    with servers.Redis() as redis, servers.PostgreSQL() as database:
        with site_for(OURS, redis, database=database.database(), **options) as site:
            fleet = Fleet(site, redis, database)
            fleet.idle()
            fleet.promptness()
            fleet.busy()
            fleet.death_of_the_leader()
            fleet.restart(database, lambda: (fleet.sessions("sessions"), fleet.sessions("xact_commit")))
            fleet.restart(redis, fleet.redis_counts)
