"""a chord of 10,000: the worker's CPU, and the page of a member. MEMBERS and ROUNDS change the run"""

import os
import time
from contextlib import ExitStack
from functools import partial

from celery import chord

from benchmarks.harness import OURS, STOCK, cpu_seconds, plain_redis, say, site_for, spread
from benchmarks.tracked_pages import milliseconds
from celery_retrykit import RetryTask
from django_retrykit.models import FailedJob, TrackedJob
from tests.support.needs import until
from tests.support.people import Person
from tests.support.servers import PostgreSQL, Redis
from tests.support.site import Site

MEMBERS, ROUNDS = int(os.environ.get("MEMBERS", 10_000)), int(os.environ.get("ROUNDS", 3))


def send(site: Site, members: list[tuple[str, tuple[int, ...]]]) -> None:
    chord([site.app.signature(*member) for member in members], site.app.signature("total")).delay()


def _work(failures: int) -> None:
    """The sender's copy of the task, which never runs."""


def cost(module: str, redis: Redis, **options: object) -> float:
    """In seconds. The worker is stopped while the members are sent, so it never idles."""
    redis.client.flushall()
    with site_for(module, redis, backend=redis.url, is_stock=module == STOCK, **options) as site:
        if module == OURS:  # a sender that knows the task tracks the job, and makes its summary
            site.app.task(name="work", base=RetryTask, shared=False, lazy=False)(_work)
        worker = site.worker(concurrency=2, loglevel="WARNING")
        for process in worker.family():
            process.suspend()
        send(site, [("work", (0,))] * MEMBERS)
        before = cpu_seconds(worker)
        for process in worker.family():
            process.resume()
        until(lambda: int(redis.client.get("total") or 0) == MEMBERS, 900)
        time.sleep(1)  # the last writes
        return cpu_seconds(worker) - before


def pages(redis: Redis, database: PostgreSQL) -> None:
    with site_for(OURS, redis, backend=redis.url, database=database.database()) as site:
        site.worker(concurrency=2, loglevel="ERROR")
        send(site, [("work", (0,))] * (MEMBERS - 100) + [("give_up", ())] * 100)
        until(lambda: TrackedJob.objects.filter(state__in=("succeeded", "failed")).count() >= MEMBERS, 900)
        row, record = (
            FailedJob.objects.filter(task_name="give_up")[0],
            TrackedJob.objects.filter(task_name="work")[0],
        )
        person = Person("bench")
        assert f"A group of {MEMBERS:,} jobs" in person.open(f"{row.pk}/change/")
        for label, address in {
            "the page of a failed member": f"{row.pk}/change/",
            "the page of one that succeeded": f"job/{record.key}/",
            "the confirmation of a requeue": f"confirm/?workflow={row.workflow}&action=requeue&select_across=1",
        }.items():
            say(label, milliseconds(partial(person.open, address)))


def main() -> None:
    with ExitStack() as stack:
        redis, database = stack.enter_context(plain_redis()), stack.enter_context(PostgreSQL())
        for label, settings in {
            "without Django": None,
            "in Django, not tracked": {"TRACK": False},
            "in Django, tracked": {},
        }.items():
            rounds = [
                [
                    cost(
                        module,
                        redis,
                        database=None if settings is None else database.database(),
                        retrykit=settings,
                    )
                    for module in (OURS, STOCK)
                ]
                for _ in range(ROUNDS)
            ]
            costs = " and ".join(spread(each, 1) for each in zip(*rounds, strict=True))
            say(f"retrykit and stock, {label}", f"{costs} s; {spread([a / b for a, b in rounds])} of stock")
        pages(redis, database)
