"""The patch "pool-flush": keeps a prefork pool's running jobs in mind when the broker's connection is lost.

Celery 5.5 forgets them there. Neither their end nor their crash would be heard of, so their messages would
stay unacknowledged, and hidden from other workers, for as long as this one lives.
"""

from functools import partial
from typing import Any

from celery.concurrency.asynpool import AsynPool
from celery.concurrency.prefork import TaskPool
from celery.worker.consumer.consumer import Consumer

from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses


def probe() -> None:
    uses(Consumer, "on_close", "flush")
    uses(TaskPool, "on_start", "_pool")
    uses(AsynPool, "flush", "_cache")


def install(worker: Worker) -> None:
    worker.on_connect.append(lambda channel: _wrap_flush(worker.consumer.pool))


def _wrap_flush(pool: Any) -> None:
    if isinstance(processes := getattr(pool, "_pool", None), AsynPool):
        pool.flush = partial(_flush, processes)


def _flush(processes: AsynPool) -> None:
    running = {key: job for key, job in processes._cache.items() if job.accepted()}
    processes.flush()
    processes._cache.update({key: job for key, job in running.items() if not job.ready()})
