"""The bootsteps that retrykit adds to a worker."""

from typing import Any

from celery import bootsteps

from celery_retrykit.background.duties import Background
from celery_retrykit.diagnosis.checks import problems
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import get_runtime
from celery_retrykit.worker import patches, stopping
from celery_retrykit.worker.host import Worker


class Preflight(bootsteps.StartStopStep):  # type: ignore[misc]
    """Refuses to start a worker on a bad policy or setting, or with a patch that does not fit its Celery."""

    def __init__(self, worker: Any, **options: Any) -> None:
        if found := problems(worker.app):
            raise found[0] if len(found) == 1 else PolicyError("\n".join(map(str, found)))
        if get_runtime(worker.app).settings.METRICS:
            from celery_retrykit.background import metrics

            metrics.share_between_processes()
        stopping.watch()

    def close(self, worker: Any) -> None:
        """Celery calls this first of all as it stops, also where no signal was the cause."""
        stopping.note_stop()


class Services(bootsteps.StartStopStep):  # type: ignore[misc]
    """Installs the patches, and runs the background threads.

    It has no `stop`, which Celery also calls for a lost connection and at the start of a warm shutdown.
    """

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        runtime = get_runtime(consumer.app).detached
        runtime.is_worker = True
        self.worker = Worker(runtime, consumer)
        for patch in patches.active(runtime):
            patch.load().install(self.worker)
        self.background = Background(runtime, self.worker)

    def start(self, consumer: Any) -> None:
        self.worker.controls.start()
        for connected in self.worker.on_connect:
            connected(consumer.task_consumer.channel)
        self.worker.main_loop.watch()
        self.worker.runs_duties = True
        self.background.start()

    def shutdown(self, consumer: Any) -> None:
        self.background.stop()
        self.worker.runs_duties = False
        self.worker.writes.try_all()
        for finish in self.worker.on_shutdown:
            finish()
        self.worker.writes.try_all()  # those that the hooks have added
        self.background.sign_off()
