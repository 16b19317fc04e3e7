"""The patch "pool-flush": keeps in mind the jobs that a prefork pool's children have.

At a shutdown or a lost connection Celery forgets those that a child has been sent but has not begun, and Celery 5.5
the running ones too. The child runs them all the same. With their end never heard of, their messages are delivered
again, and a job that has failed goes on as two chains of retries.

And when a child exits while the pool clears up after another, Celery gives its job to the next child without reading
that it had begun. In a warm shutdown it sleeps for half a second at each child that has nothing to say, while the
messages of finished jobs wait to be acknowledged.
"""

from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from typing import Any

from billiard.pool import ApplyResult
from celery.concurrency.asynpool import AsynPool, ResultHandler
from celery.concurrency.prefork import TaskPool
from celery.worker import state
from celery.worker.consumer.consumer import Consumer

from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses

#: In a warm shutdown, the pool looks for jobs past their time limit between its waits for a result.
_LOOK_AT_LIMITS = 0.1


def probe() -> None:
    uses(Consumer, "on_close", "flush")
    uses(TaskPool, "on_start", "_pool")
    uses(AsynPool, "flush", "_cache", "_write_to", "_is_alive", "outbound_buffer")
    uses(AsynPool, "on_job_process_down", "on_partial_read")
    uses(AsynPool, "process_flush_queues", "on_state_change")
    uses(ApplyResult, "__init__", "_accept_callback")
    uses(ResultHandler, "on_stop_not_started", "_flush_outqueue", "fileno_to_outq")


def install(worker: Worker) -> None:
    worker.on_connect.append(lambda channel: _wrap_flush(worker.consumer.pool))


def _wrap_flush(pool: Any) -> None:
    if isinstance(processes := getattr(pool, "_pool", None), AsynPool):
        pool.flush = partial(_flush, processes)
        processes.on_partial_read = partial(_hear_it_out, processes)
        processes._result_handler._flush_outqueue = partial(_read_if_ready, processes._result_handler)


def _flush(processes: AsynPool) -> None:
    # One that is still to be written can name a child all the same, if it was taken from a child that has exited.
    unwritten = set(processes.outbound_buffer)
    jobs = {key: job for key, job in processes._cache.items() if job not in unwritten}
    processes.flush()
    processes._cache.update({key: job for key, job in jobs.items() if _is_with_a_child(job)})


def _read_if_ready(results: ResultHandler, fd: int, *args: Any) -> Any:
    with suppress(OSError, ValueError):  # a pipe has been closed, which Celery's own method deals with
        if fd in results.fileno_to_outq and fd not in wait(list(results.fileno_to_outq), _LOOK_AT_LIMITS):
            return None
    return type(results)._flush_outqueue(results, fd, *args)


def _hear_it_out(processes: AsynPool, job: Any, dead_child: Any) -> None:
    if not job.accepted():
        processes.process_flush_queues(dead_child)
    type(processes).on_partial_read(processes, job, dead_child)


def _is_with_a_child(job: Any) -> bool:
    return not job.ready() and (job.accepted() or bool(job._write_to and job._write_to._is_alive()))


def running_requests(pool: Any) -> list[Any]:
    """For any thread. These include the ones that a child has, but that Celery does not count as active yet."""
    with_children = [request for job in _jobs_of(pool) if (request := _request_of(job))]
    while True:
        with suppress(RuntimeError):  # the main thread is changing that weak set
            return [*state.active_requests, *with_children]


def discard(pool: Any, request: Any) -> None:
    """The prefork pool lists a job before it pickles it. If that fails, it would wait for the job at its shutdown."""
    for job in _jobs_of(pool):
        if _request_of(job) is request:
            job.discard()


def _jobs_of(pool: Any) -> list[Any]:
    return list(getattr(getattr(pool, "_pool", None), "_cache", {}).values())


def _request_of(job: Any) -> Any:
    return getattr(job._accept_callback, "__self__", None)
