"""Makes a worker's status, on a thread, from what Celery keeps anyway. A job pays nothing for it."""

import time
from collections import Counter
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import celery
from celery.worker import state

from celery_retrykit.operations.readiness import broker_trouble
from celery_retrykit.stores.worker_status import RunningJob, WorkerStatus
from celery_retrykit.text import one_line
from celery_retrykit.worker.host import Worker, is_stopping

_MOST_LISTED = 50
#: A main loop that has been silent for this long may be waiting for a broker that is down.
_ASK_BROKER_AFTER = 5.0


class OwnStatus:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.version = worker, "unknown"
        with suppress(PackageNotFoundError):
            self.version = version("celery-retrykit")
        self._started_at = self._began_at = self._excused_at = time.monotonic()
        self._jobs_begun = 0

    def __call__(self) -> WorkerStatus:
        now, consumer, loop = time.monotonic(), self.worker.consumer, self.worker.main_loop
        if self._jobs_begun != state.all_total_count[0]:
            self._jobs_begun, self._began_at = state.all_total_count[0], now
        may_wait = is_stopping() or loop.waits_for_a_job()
        is_silent = not may_wait and now - loop.ran_at > _ASK_BROKER_AFTER
        has_lost_broker = is_silent and broker_trouble(self.worker.runtime) is not None
        if may_wait or has_lost_broker:
            self._excused_at = now
        active, queues = _copy(state.active_requests), sorted(self.worker.queues())
        return WorkerStatus(
            name=consumer.hostname,
            version=self.version,
            celery_version=celery.__version__,
            pool=type(consumer.pool).__module__.rpartition(".")[2],
            queues=queues,
            slots=consumer.pool.limit if consumer.pool.is_green else consumer.pool.num_processes,
            slots_in_use=len(active),
            running=sorted(map(_running, active), key=self._urgency, reverse=True)[:_MOST_LISTED],
            prefetched=dict(Counter(_queue_of(each) for each in _copy(state.reserved_requests) - active)),
            alive_for=round(now - self._started_at, 1),
            began_nothing_for=round(now - self._began_at, 1),
            silent_for=round(max(now - max(loop.ran_at, self._excused_at), 0), 1),
            is_stopping=is_stopping(),
            has_lost_broker=has_lost_broker,
        )

    def _urgency(self, job: RunningJob) -> tuple[bool, float]:
        return self.worker.runtime.settings.runs_too_long(job.task_name, job.seconds), job.seconds


def _copy(requests: Any) -> set[Any]:
    """Of one of Celery's weak sets, in one step, since the main thread may change it meanwhile."""
    return {request for reference in requests.data.copy() if (request := reference()) is not None}


def _running(request: Any) -> RunningJob:
    seconds = max(time.time() - request.time_start, 0) if request.time_start else 0
    return RunningJob(
        task_id=one_line(str(request.id), 255), task_name=request.name, seconds=round(seconds, 1)
    )


def _queue_of(request: Any) -> str:
    """Only a protected task's request knows its queue. For another, the routing key is usually the queue's name."""
    arrival = getattr(request, "arrival", None)
    return str(arrival.envelope.route.queue if arrival else request.delivery_info.get("routing_key"))
