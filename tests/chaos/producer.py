"""A web process of a chaos run. Each transaction takes an order and sends its job, and one in five rolls back."""

import random
import sys
import time
from contextlib import suppress
from itertools import count

import django
from django.db import connection, transaction

ORDERS = "chaos_orders"
#: Each process numbers its orders from a multiple of this.
FIRST_ORDER = 1_000_000


def countdown(site, seconds):
    """With quorum queues, Celery raises an error for less than a second."""
    return seconds + bool(seconds and site["is_quorum"])


def take_order(number, seed, rng):
    from tests.chaos import tasks

    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO {ORDERS} VALUES (%s)", [number])
        transaction.on_commit(lambda: time.sleep(0.1))  # where most kills then fall
        tasks.order.apply_async_on_commit((number, seed), task_id=str(number))
        wait = countdown(tasks.SITE, rng.choice((0, 0.3)))
        rng.choice(tasks.unique).apply_async((number % 7, number), countdown=wait)
        transaction.set_rollback(rng.random() < 0.2)


if __name__ == "__main__":
    django.setup()
    import tests.project.app  # noqa: F401

    first, seed = map(int, sys.argv[1:])
    rng = random.Random(first + seed)
    print("ready")
    for number in count(first):
        try:
            take_order(number, seed, rng)
        except Exception:
            with suppress(Exception):
                connection.close()
            time.sleep(0.1)
        time.sleep(0.02)
