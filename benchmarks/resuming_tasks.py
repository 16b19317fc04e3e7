"""The tasks of the benchmark `resuming`."""

import time
from functools import cache

import psutil
import redis
from celery import shared_task

from celery_retrykit import RetryTask, current_context
from tests.project.app import SITE


@cache
def client() -> redis.Redis:
    return redis.Redis.from_url(SITE["broker"])


def note(number: int, key: int) -> None:
    client().rpush("runs", time.monotonic())


shared_task(name="unordered", base=RetryTask)(note)
shared_task(name="ordered", base=RetryTask, policy={"ordered": "key"})(note)


@shared_task(name="steps", base=RetryTask)
def steps(count: int, **options: bool) -> float:
    """Returns the milliseconds for each."""
    context, began = current_context(), time.perf_counter()
    for number in range(count):
        context.step(str(number), int, **options)
    return (time.perf_counter() - began) / count * 1e3


@shared_task(name="over_a_range", base=RetryTask)
def over_a_range(count: int) -> float:
    """Returns the microseconds that `each` adds to an item."""
    seconds = []
    for items in (range(count), current_context().each("items", range(count))):
        began = time.perf_counter()
        for _ in items:
            pass
        seconds.append(time.perf_counter() - began)
    return (seconds[1] - seconds[0]) / count * 1e6


@shared_task(name="over_rows", base=RetryTask)
def over_rows(every: int) -> list[float]:
    """Returns the process's MiB after each so many rows."""
    from django.contrib.auth.models import Group

    rows = enumerate(current_context().each("rows", Group.objects.all()), 1)
    return [psutil.Process().memory_info().rss / 2**20 for number, _ in rows if number % every == 0]
