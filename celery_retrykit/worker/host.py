"""The worker, as its patches see it."""

from collections.abc import Callable
from typing import Any

from celery.worker import state

from celery_retrykit.jobs.counting import EventBuffer
from celery_retrykit.jobs.tracking import buffer_of
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.notices import Notices
from celery_retrykit.tracking.heartbeat import new_worker_number, worker_name
from celery_retrykit.tracking.reports import Reports
from celery_retrykit.worker.control_reader import ControlReader
from celery_retrykit.worker.jobs_in_hand import JobsInHand
from celery_retrykit.worker.main_loop import MainLoop
from celery_retrykit.worker.pending_writes import PendingWrites


def is_stopping() -> bool:
    return state.should_stop is not None or state.should_terminate is not None


class Worker:
    def __init__(self, runtime: Runtime, consumer: Any) -> None:
        self.runtime, self.consumer = runtime, consumer
        self.number = new_worker_number()
        self.name = worker_name(self.number, runtime.scope)
        self.notices = Notices(runtime.redis, runtime.prefix, runtime.scope.suffix)
        self.writes = PendingWrites(runtime)
        self.controls = ControlReader(runtime, consumer)
        self.events = EventBuffer(runtime)
        self.main_loop = MainLoop(consumer, runtime.tracks_jobs)
        self.jobs: JobsInHand | None = None
        if runtime.database and (buffer := buffer_of(runtime)):
            reports = Reports(runtime.database.reporters, self.name, consumer.hostname, self.notices.latest)
            self.jobs = JobsInHand(runtime, self.name, buffer, reports)
        # The patches "redis-acks", "sqs-visibility" and "protected-tasks" set these, if they are on.
        self.unacked: Any = None
        self.hidden_messages: Any = None
        self.marks: Any = None
        #: The patch "dead-connections" sets this on Redis.
        self.watch_fetch: Callable[[], None] | None = None
        #: True from the first connection until the shutdown, through outages and a warm shutdown.
        self.runs_duties = False
        #: Called with the consumer's channel, each time that it connects to the broker.
        self.on_connect: list[Callable[[Any], None]] = []
        #: Called with a protected task and its message, if that has an ETA. True says that it is dealt with.
        self.on_eta: list[Callable[[Any, Any], bool]] = []
        #: Called once the duties have stopped.
        self.on_shutdown: list[Callable[[], None]] = []

    def queues(self) -> list[str]:
        return [queue.name for queue in getattr(self.consumer.task_consumer, "queues", ())]
