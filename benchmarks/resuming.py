"""what steps, loops and ordered jobs cost, on PostgreSQL"""

import time
from itertools import pairwise

from django.db import connection

from benchmarks import resuming_tasks
from benchmarks.harness import plain_redis, say, site_for, spread
from tests.support import servers
from tests.support.needs import until
from tests.support.site import Process, Site

STEPS, ITEMS, ROWS, KEYS, IN_ONE_LINE, ROUNDS = 1000, 5_000_000, 5_000_000, 10_000, 200, 3


def rows_written(site: Site) -> int:
    """To the table of progress, by sessions that have ended."""
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT n_tup_ins + n_tup_upd FROM pg_stat_user_tables WHERE relname LIKE '%%progressentry'"
        )
        return int(cursor.fetchone()[0])


def steps(site: Site) -> None:
    for label, options in {
        "a step": {},
        "with once": {"once": True},
        "with atomic": {"atomic": True},
    }.items():
        before, worker = rows_written(site), site.worker(loglevel="WARNING")
        each = site.ended(site.app.send_task("steps", (STEPS,), options), 120)
        worker.stop()
        time.sleep(1)  # a session publishes its counts as it ends
        say(label, f"{each:.2f} ms, {(rows_written(site) - before) / STEPS:.2f} writes")


def loops(site: Site) -> None:
    added = [site.ended(site.app.send_task("over_a_range", (ITEMS,)), 120) for _ in range(ROUNDS)]
    say("each adds to an item of a range", f"{spread(added)} µs")
    with connection.cursor() as cursor:
        cursor.execute("DROP INDEX IF EXISTS auth_group_name_a6ea08ec_like")
        cursor.execute("ALTER TABLE auth_group DROP CONSTRAINT auth_group_name_key")
        cursor.execute("INSERT INTO auth_group (name) SELECT n FROM generate_series(1, %s) n", [ROWS])
    sizes = site.ended(site.app.send_task("over_rows", (ROWS // 5,)), 900)
    say(
        f"the process after each {ROWS // 5:,} rows of a queryset",
        f"{', '.join(f'{n:.0f}' for n in sizes)} MiB",
    )


def starts(site: Site, redis: servers.Redis, worker: Process, task: str, keys: list[int]) -> list[float]:
    """When each job began. The worker is stopped while they are sent."""
    redis.client.delete("runs")
    for process in worker.family():
        process.suspend()
    for number, key in enumerate(keys):
        site.app.tasks[task].apply_async((number, key), ignore_result=True)
    for process in worker.family():
        process.resume()
    until(lambda: time.sleep(0.2) or redis.client.llen("runs") == len(keys), 900)
    return [float(at) for at in redis.client.lrange("runs", 0, -1)]


def order(site: Site, redis: servers.Redis, worker: Process) -> None:
    paces: dict[str, list[float]] = {"ordered": [], "unordered": []}
    for task in [*paces] * ROUNDS:
        times = starts(site, redis, worker, task, list(range(KEYS)))
        paces[task].append(KEYS / (times[-1] - times[0]))
    ratios = [ordered / unordered for ordered, unordered in zip(*paces.values(), strict=True)]
    both = " and ".join(spread(each, 0) for each in paces.values())
    say(f"{KEYS:,} keys, ordered and not", f"{both} jobs a second; {spread(ratios)} of the pace")
    times = starts(site, redis, worker, "ordered", [0] * IN_ONE_LINE)[
        IN_ONE_LINE // 2 :
    ]  # all are held by then
    say("from one job of a key to the next", f"{spread([(b - a) * 1e3 for a, b in pairwise(times)], 1)} ms")


def main() -> None:
    with plain_redis() as redis, servers.PostgreSQL() as database:
        with site_for(
            resuming_tasks.__name__, redis, backend=redis.url, database=database.database()
        ) as site:
            steps(site)
            worker = site.worker(concurrency=2, loglevel="WARNING")
            order(site, redis, worker)
            loops(site)
