"""The queues and the workers as they are now, for pages, commands, metrics and alerts."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from celery_retrykit.messages.brokers.base import QueueState
from celery_retrykit.operations.readiness import broker_trouble, queues_being_read
from celery_retrykit.operations.requeue.queues import known_queues
from celery_retrykit.policy.durations import in_words
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.tracked import Flow, TrackedJobs
from celery_retrykit.stores.worker_status import RunningJob, WorkerStatus
from celery_retrykit.tracking.remote_control import queues_by_worker

#: A main loop that has been silent for so many seconds has stopped.
STOPPED_AFTER = 60.0


@dataclass(frozen=True, kw_only=True)
class Queue:
    """None stands for what cannot be known."""

    name: str
    #: The jobs that have not begun, whether the broker has them or a worker has fetched them.
    length: int | None
    #: The seconds for which the oldest tracked job has been on the broker.
    oldest: float | None
    #: The live workers with retrykit that read it.
    readers: list[WorkerStatus]
    #: How many more readers the broker has seen.
    other_readers: int | None

    @property
    def has_jobs(self) -> bool:
        return self.oldest is not None if self.length is None else self.length > 0


class Fleet:
    """One look. Each thing is read once, when it is first needed."""

    def __init__(self, runtime: Runtime, may_ask_workers: bool = False) -> None:
        """Asking the workers takes a second, which is too long for a page."""
        self.runtime, self.may_ask_workers = runtime, may_ask_workers

    @cached_property
    def workers(self) -> list[WorkerStatus]:
        return self.runtime.dispatchers.workers() if self.runtime.dispatchers else []

    @cached_property
    def broker_trouble(self) -> str | None:
        return broker_trouble(self.runtime)

    @cached_property
    def queues(self) -> list[Queue]:
        """Those that a setting, a task, a worker or a tracked job names."""
        return self._queues([name for worker in self.workers for name in worker.queues], without=())

    def unread_queues(self, also: Collection[str] = ()) -> list[Queue]:
        """Those that no worker with retrykit reads, among the same and these. The broker is asked of no others."""
        read = queues_being_read(self.runtime)
        return self._queues(also, without=read)

    def _queues(self, also: Collection[str], without: Collection[str]) -> list[Queue]:
        tracked = self._tracked.queues() if self._tracked else []
        names = sorted({*known_queues(self.runtime), *also, *tracked}.difference(without))
        lasting = (name for name in names if not self.runtime.broker.route_of(name).kind)
        return [self._queue(name, name in tracked) for name in lasting]

    def flow(self, queue: Queue) -> Flow | None:
        return self._tracked.flow(queue.name, self._now) if self._tracked else None

    def other_readers(self, queue: Queue) -> int | None:
        """How many workers without retrykit read it."""
        if queue.other_readers is not None or not self.may_ask_workers or self.broker_trouble:
            return queue.other_readers
        if self._queues_by_worker is None:
            return None
        ours = {worker.name for worker in self.workers}
        return sum(queue.name in read for name, read in self._queues_by_worker.items() if name not in ours)

    def unknowns(self) -> list[str]:
        """What the figures on queues leave out, in sentences."""
        notes = [
            "Ages and jobs a minute come from tracked jobs, and leave out any others."
            if self._tracked
            else "No job is tracked, so ages and jobs a minute are not known, and a queue that no setting, task or "
            "worker names is not listed. Tracking needs the Django app, with TRACK on."
        ]
        if any(self.other_readers(queue) is None for queue in self.queues):
            notes.append("A worker without retrykit may read a queue too, and is not shown here.")
        return notes

    @property
    def _tracked(self) -> TrackedJobs | None:
        return self.runtime.database.tracked if self.runtime.database and self.runtime.tracks_jobs else None

    @cached_property
    def _now(self) -> float:
        return self._tracked.now() if self._tracked else 0.0

    @cached_property
    def _queues_by_worker(self) -> dict[str, list[str]] | None:
        return queues_by_worker(self.runtime)

    def _queue(self, name: str, has_tracked_jobs: bool) -> Queue:
        state = None if self.broker_trouble else self.runtime.publisher.look_at(name)
        readers = [worker for worker in self.workers if name in worker.queues and not worker.is_stopping]
        since = self._tracked.queued_since(name) if self._tracked and has_tracked_jobs else None
        return Queue(
            name=name,
            length=state.length + sum(each.prefetched.get(name, 0) for each in readers) if state else None,
            oldest=None if since is None else round(max(self._now - since, 0), 1),
            readers=readers,
            other_readers=_other_readers(state, len(readers)) if state else None,
        )


def _other_readers(state: QueueState, ours: int) -> int | None:
    """RabbitMQ counts its readers. On SQS, a hidden message shows that somebody reads."""
    if state.readers is not None:
        return max(state.readers - ours, 0)
    return 1 if state.hidden and not ours else None


def has_stopped(worker: WorkerStatus) -> bool:
    return worker.silent_for >= STOPPED_AFTER


def state_of(worker: WorkerStatus) -> str:
    if has_stopped(worker):
        return "stuck"
    if worker.is_stopping:
        return "stopping"
    return "reconnecting" if worker.has_lost_broker else "ok"


def in_a_phrase(job: RunningJob) -> str:
    return f"{job.task_name}[{job.task_id}] for {in_words(job.seconds)}"


def readers_in_words(queue: Queue, others: int | None) -> str:
    names = [worker.name for worker in queue.readers]
    if others:
        names.append(f"{others:,} without retrykit")
    return ", ".join(names) or ("none known" if others is None else "none")
