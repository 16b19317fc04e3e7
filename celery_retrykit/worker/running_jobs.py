"""The patch "pool-flush": keeps in mind the jobs that a prefork pool's children have.

At a shutdown or a lost connection Celery forgets those that a child has been sent but has not begun, and Celery 5.5
the running ones too. The child runs them all the same. With their end never heard of, their messages are delivered
again, and a job that has failed goes on as two chains of retries.

And when a child exits while the pool clears up after another, Celery gives its job to the next child without reading
that it had begun.
"""

from contextlib import suppress
from functools import partial
from typing import Any

from billiard.pool import ApplyResult
from celery.concurrency.asynpool import AsynPool
from celery.concurrency.prefork import TaskPool
from celery.worker import state
from celery.worker.consumer.consumer import Consumer

from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses


def probe() -> None:
    uses(Consumer, "on_close", "flush")
    uses(TaskPool, "on_start", "_pool")
    uses(AsynPool, "flush", "_cache", "_write_to", "_is_alive")
    uses(AsynPool, "on_job_process_down", "on_partial_read")
    uses(AsynPool, "process_flush_queues", "on_state_change")
    uses(ApplyResult, "__init__", "_accept_callback")


def install(worker: Worker) -> None:
    worker.on_connect.append(lambda channel: _wrap_flush(worker.consumer.pool))


def _wrap_flush(pool: Any) -> None:
    if isinstance(processes := getattr(pool, "_pool", None), AsynPool):
        pool.flush = partial(_flush, processes)
        processes.on_partial_read = partial(_hear_it_out, processes)


def _flush(processes: AsynPool) -> None:
    jobs = dict(processes._cache)
    processes.flush()
    processes._cache.update({key: job for key, job in jobs.items() if _is_with_a_child(job)})


def _hear_it_out(processes: AsynPool, job: Any, dead_child: Any) -> None:
    if not job.accepted():
        processes.process_flush_queues(dead_child)
    type(processes).on_partial_read(processes, job, dead_child)


def _is_with_a_child(job: Any) -> bool:
    return not job.ready() and (job.accepted() or bool(job._write_to and job._write_to._is_alive()))


def running_requests(pool: Any) -> list[Any]:
    """For any thread. These include the ones that a child has, but that Celery does not count as active yet."""
    jobs = list(getattr(getattr(pool, "_pool", None), "_cache", {}).values())
    with_children = [request for job in jobs if (request := getattr(job._accept_callback, "__self__", None))]
    while True:
        with suppress(RuntimeError):  # the main thread is changing that weak set
            return [*state.active_requests, *with_children]
