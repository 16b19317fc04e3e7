"""How many jobs wait, for the console and the metrics."""

import time
from typing import NamedTuple

from celery_retrykit.jobs.kit import Kit


class Census(NamedTuple):
    #: Parked until their next run.
    waiting: int
    #: Parked until a guard releases them.
    held: int
    #: The seconds by which the longest due job is overdue.
    lateness: float


def take_census(kit: Kit) -> Census:
    held = kit.redis_parking.count_held() if kit.redis_parking else 0
    soonest = [job.due for store in kit.parking if (job := next(store.waiting(), None))]
    lateness = max([0.0, *(time.time() - due for due in soonest)])
    return Census(max(sum(store.count() for store in kit.parking) - held, 0), held, lateness)
