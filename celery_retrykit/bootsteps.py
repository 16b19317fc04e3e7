"""The bootsteps that retrykit adds to a worker."""

from contextlib import suppress
from typing import Any

from celery import bootsteps

from celery_retrykit.background import tickers
from celery_retrykit.checks import problems
from celery_retrykit.jobs.presence import Presence
from celery_retrykit.log import warn_rarely
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import get_runtime
from celery_retrykit.ticker import Ticker, stop
from celery_retrykit.worker import patches
from celery_retrykit.worker.host import Worker


class Preflight(bootsteps.Step):  # type: ignore[misc]
    """Refuses to start a worker on a bad policy or setting, or with a patch that does not fit its Celery."""

    def __init__(self, worker: Any, **options: Any) -> None:
        if found := problems(worker.app):
            raise found[0] if len(found) == 1 else PolicyError("\n".join(map(str, found)))
        if get_runtime(worker.app).settings.METRICS:
            from celery_retrykit import metrics

            metrics.share_between_processes()


class Services(bootsteps.StartStopStep):  # type: ignore[misc]
    """Installs the patches, and runs the background threads.

    It has no `stop`, which Celery also calls for a lost connection and at the start of a warm shutdown.
    """

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        runtime = get_runtime(consumer.app).detached
        runtime.is_worker = True
        self.worker = Worker(runtime, consumer)
        self.presence = Presence(
            runtime, lambda: [q.name for q in getattr(consumer.task_consumer, "queues", ())]
        )
        groups = {"trends": self.worker.trends.flush}, {"pauses and overrides": runtime.board.refresh}
        runtime.board.share()
        self.worker.tickers += [
            *tickers(runtime, self.presence),
            *(Ticker(runtime, group) for group in groups),
        ]
        if address := runtime.settings.METRICS:
            from celery_retrykit import metrics

            self.worker.tickers.append(
                Ticker(runtime, {"metrics": metrics.Endpoint(runtime, *address).refresh})
            )
        for patch in patches.active(runtime):
            patch.load().install(self.worker)

    def start(self, consumer: Any) -> None:
        try:  # before the first job
            self.worker.runtime.board.refresh()
        except Exception as error:
            warn_rarely("Cannot read the pauses and overrides, so jobs run without them for now", error)
        for connected in self.worker.on_connect:
            connected(consumer.task_consumer.channel)
        for ticker in self.worker.tickers:
            if not ticker.is_running:
                ticker.start()

    def shutdown(self, consumer: Any) -> None:
        stop(self.worker.tickers)
        for finish in self.worker.on_shutdown:
            finish()
        with suppress(Exception):  # a store that is down does not keep a worker from stopping
            self.presence.leave()
            self.worker.trends.flush()
