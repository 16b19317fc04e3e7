"""The bootsteps that RetryTask adds to a worker."""

from typing import Any

from celery import bootsteps

from celery_retrykit.jobs.dispatcher import duties
from celery_retrykit.jobs.kit import get_kit
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.task.startup import problems
from celery_retrykit.worker import memory, revokes, running_jobs
from celery_retrykit.worker.courier import Courier
from celery_retrykit.worker.redis_custody import Custody
from celery_retrykit.worker.strays import Strays
from celery_retrykit.worker.ticker import Ticker


class Preflight(bootsteps.Step):  # type: ignore[misc]
    """Refuses to start a worker on a bad policy or setting, and prepares for its child processes."""

    def __init__(self, worker: Any, **options: Any) -> None:
        if found := problems(worker.app):
            raise found[0] if len(found) == 1 else PolicyError("\n".join(map(str, found)))
        if get_kit(worker.app).settings.METRICS:
            from celery_retrykit import metrics

            metrics.share_between_processes()
        memory.install()


class Services(bootsteps.StartStopStep):  # type: ignore[misc]
    """Runs the dispatcher, the courier and the custody of messages.

    They go on through a lost connection and a warm shutdown, for both of which Celery calls `stop`.
    """

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        kit = get_kit(consumer.app)
        courier = consumer.retrykit_courier = Courier(kit)
        self.tickers = [courier.ticker, *(Ticker(kit, group) for group in duties(kit))]
        if address := kit.settings.METRICS:
            from celery_retrykit import metrics

            self.tickers.append(Ticker(kit, {"metrics": metrics.Endpoint(kit, *address).refresh}))
        self.custody = None
        transport = consumer.conninfo.transport
        plain_redis = transport.driver_type == "redis" and "cluster" not in type(transport).__module__
        if plain_redis and consumer.conninfo.transport_options.get("ack_emulation", True):
            self.custody = Custody(kit, courier)
            self.tickers.append(self.custody.ticker)
        if kit.failures:
            Strays(kit, consumer, courier).install()
        revokes.install()

    def start(self, consumer: Any) -> None:
        running_jobs.keep(consumer.pool)
        if self.custody:
            self.custody.adopt(consumer.task_consumer.channel)
        for ticker in self.tickers:
            if not ticker.is_running:
                ticker.start()

    def shutdown(self, consumer: Any) -> None:
        for ticker in self.tickers:
            ticker.stop()
        if self.custody:
            self.custody.close()
