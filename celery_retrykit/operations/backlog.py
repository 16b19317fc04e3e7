"""How many jobs wait, for the console and the metrics."""

import time
from itertools import islice
from typing import NamedTuple

from celery_retrykit.runtime import Runtime

#: Parked jobs that are overdue by more than this are late.
LATE = 30.0
_LOOKED_AT = 500


class Backlog(NamedTuple):
    #: Parked until their next run.
    waiting: int
    #: Parked until a guard or a resume releases them.
    held: int
    #: The seconds by which the longest due job is overdue.
    lateness: float


def measure_backlog(runtime: Runtime) -> Backlog:
    held = sum(store.count_held() for store in runtime.parking)
    waiting = max(sum(store.count() for store in runtime.parking) - held, 0)
    return Backlog(waiting, held, measure_lateness(runtime))


def measure_lateness(runtime: Runtime) -> float:
    firsts = (islice(store.waiting(), _LOOKED_AT) for store in runtime.parking)
    own = (
        next((job for job in jobs if not runtime.scope.is_foreign(job.environment)), None) for jobs in firsts
    )
    soonest = [job.due for job in own if job]
    return max([0.0, *(time.time() - due for due in soonest)])


class Unsent(NamedTuple):
    """What is in the outbox, and should be on the broker."""

    jobs: int
    #: When the oldest was sent, in seconds since the epoch.
    since: float


def measure_unsent(runtime: Runtime) -> Unsent | None:
    jobs, since = runtime.database.outbox.unsent() if runtime.database else (0, None)
    return None if since is None else Unsent(jobs, since)
