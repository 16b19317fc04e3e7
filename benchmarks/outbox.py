"""the outbox on PostgreSQL, with a Redis broker, and its backlog to RabbitMQ too"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from unittest.mock import patch

from django.db import connection, transaction

from benchmarks.harness import OURS, plain_redis, say, site_for, spread
from celery_retrykit import RetryTask
from celery_retrykit.sending import outbox
from celery_retrykit.waiting.dispatcher import dispatch_due
from celery_retrykit.worker.patches import speed_up_publishing
from tests.support import servers
from tests.support.site import Site

MANY = 10_000


def nothing() -> None:
    """A sender needs only a task's name."""


def seconds(action: Callable[[], object]) -> float:
    started = time.monotonic()
    action()
    return time.monotonic() - started


def latency(site: Site, redis: servers.Redis, task: RetryTask) -> None:
    worker, late = site.worker(concurrency=2, loglevel="ERROR"), defaultdict(list)
    for _ in range(200):
        for task.outbox in (False, True):
            redis.client.delete("started")
            with transaction.atomic(), connection.cursor() as cursor:
                cursor.execute("UPDATE orders SET number = number + 1")
                task.delay_on_commit()
                committing = time.time()
            while not (started := redis.client.get("started")):
                time.sleep(0.005)
            late[task.outbox].append(1000 * (float(started) - committing))
    worker.stop()
    say("commit to start, in ms: delay_on_commit", spread(late[False], 1))
    say("commit to start, in ms: the outbox", spread(late[True], 1))


def send(task: RetryTask, count: int) -> None:
    with transaction.atomic():
        for _ in range(count):
            task.delay()


def statements(task: RetryTask, count: int) -> None:
    words: list[str] = []
    with connection.execute_wrapper(lambda run, sql, *rest: words.append(sql.split()[0]) or run(sql, *rest)):
        took = seconds(lambda: send(task, count))
    say(f"{count:,} in a transaction", f"{dict(Counter(words))}, {took:.3f} s")


def drain(site: Site, task: RetryTask) -> float:
    with patch.object(outbox, "publish_promptly", return_value=0):  # as while the broker is down
        send(task, MANY)
    store, before = site.runtime.detached.parking[-1], site.runtime.publisher.look_at(site.queue).length
    time.sleep(2)  # until all are due

    def dispatch() -> None:
        while dispatch_due(site.runtime.detached, store) == 0:
            pass

    took = seconds(dispatch)
    assert (site.runtime.publisher.look_at(site.queue).length - before, store.count()) == (MANY, 0)
    return MANY / took


def many_in_a_transaction(task: RetryTask) -> None:
    rounds = []
    for _ in range(3):
        times = []
        for task.outbox in (False, True):
            times.append(seconds(lambda: send(task, MANY)))
        rounds.append(times)
    direct, outboxed = zip(*rounds, strict=True)
    say(
        f"{MANY:,} sends, directly and through the outbox", f"{spread(direct, 1)} and {spread(outboxed, 1)} s"
    )
    say("  the ratio", spread([b / a for a, b in rounds]))


def backlog(site: Site, broker: servers.Server, task: RetryTask) -> None:
    speed_up_publishing(site.runtime)
    rates = [drain(site, task) for _ in range(3)]
    say(f"a backlog drains to {type(broker).__name__}, in jobs a second", spread(rates, 0))


def to_rabbitmq(database: servers.PostgreSQL) -> None:
    with servers.RabbitMQ() as rabbitmq, site_for(OURS, rabbitmq, database=database.database()) as site:
        task = site.app.task(name="fresh", base=RetryTask, outbox=True, shared=False, lazy=False)(nothing)
        task.delay()  # which declares the queue
        backlog(site, rabbitmq, task)


def main() -> None:
    with plain_redis() as redis, servers.PostgreSQL() as database:
        with site_for(OURS, redis, database=database.database()) as site:
            connection.cursor().execute("CREATE TABLE orders AS SELECT 0 AS number")
            task = site.app.task(name="fresh", base=RetryTask, shared=False, lazy=False)(nothing)
            latency(site, redis, task)
            many_in_a_transaction(task)
            for count in (1, MANY):
                statements(task, count)
            with redis.frozen():
                first, *later = (1000 * seconds(task.delay) for _ in range(20))
            say("the broker hangs: the first call, and later ones, in ms", f"{first:.0f}; {spread(later, 1)}")
            site.runtime.database.parking.remove(list(site.runtime.database.parking.waiting()))
            backlog(site, redis, task)
        to_rabbitmq(database)
