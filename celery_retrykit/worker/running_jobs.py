"""Keeps a prefork pool's running jobs in mind when the broker's connection is lost.

Celery 5.5 forgets them there. Neither their end nor their crash would be heard of, so their messages would
stay unacknowledged, and hidden from other workers, for as long as this one lives.
"""

from functools import partial
from typing import Any

from celery.concurrency.asynpool import AsynPool


def keep(pool: Any) -> None:
    if isinstance(processes := getattr(pool, "_pool", None), AsynPool):
        pool.flush = partial(_flush, processes)


def _flush(processes: AsynPool) -> None:
    running = {key: job for key, job in processes._cache.items() if job.accepted()}
    processes.flush()
    processes._cache.update({key: job for key, job in running.items() if not job.ready()})
