"""Prometheus metrics, which the METRICS setting turns on. No label holds an id, a key or an error."""

import atexit
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any
from uuid import uuid4

from billiard.process import current_process
from prometheus_client import CollectorRegistry, Counter, multiprocess, start_http_server, values
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from celery_retrykit.alerts.conditions import paused_batches
from celery_retrykit.guards.breaker_status import STATES
from celery_retrykit.log import logger
from celery_retrykit.operations.backlog import measure_backlog
from celery_retrykit.operations.controls import breakers
from celery_retrykit.operations.controls.breakers import policies_by_breaker
from celery_retrykit.operations.controls.pauses import pauses
from celery_retrykit.operations.fleet import Fleet, has_stopped
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.policy.listeners import RetryListener
from celery_retrykit.policy.retry_policy import RetryContext
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.trends import LAST_ATTEMPT

_FOLDER = "PROMETHEUS_MULTIPROC_DIR"
_REFRESH = 5.0


class _Counter(Counter):
    """In a worker it is kept in that worker's own files. The project's metrics stay where they are."""

    value_class: Any = None
    files = ""

    def _metric_init(self) -> None:
        if _Counter.value_class is None:
            super()._metric_init()
            return
        names = self._type, self._name, f"{self._name}_total"
        self._value = _Counter.value_class(*names, self._labelnames, self._labelvalues, self._documentation)
        self._created = time.time()


@cache
def _counters() -> dict[str, Counter]:
    """Made at their first use, by which time a worker has chosen where they are kept."""
    return {
        "attempts": _Counter("retrykit_attempts", "Attempts that ended.", ["task", "outcome"]),
        "retries": _Counter("retrykit_retries", "Retries that were scheduled.", ["task"]),
        "late_successes": _Counter(
            "retrykit_successes_after_retry", "Jobs that succeeded at a later attempt.", ["task", "attempt"]
        ),
        "give_ups": _Counter("retrykit_give_ups", "Jobs that gave up.", ["task", "reason"]),
    }


class Counting(RetryListener):
    def on_success(self, context: RetryContext) -> None:
        _counters()["attempts"].labels(context.task_name, "succeeded").inc()
        if context.attempt > 1:
            _counters()["late_successes"].labels(context.task_name, min(context.attempt, LAST_ATTEMPT)).inc()

    def on_error(self, context: RetryContext) -> None:
        _counters()["attempts"].labels(context.task_name, "failed").inc()

    def on_retry(self, context: RetryContext) -> None:
        _counters()["retries"].labels(context.task_name).inc()

    def on_give_up(self, context: RetryContext) -> None:
        _counters()["give_ups"].labels(context.task_name, context.reason).inc()


def share_between_processes() -> None:
    """Before the first fork: keep counters in files, so that the main process can add up its children's."""
    if not (folder := os.environ.get(_FOLDER)):
        folder = os.environ[_FOLDER] = tempfile.mkdtemp(prefix="retrykit-metrics-")
        owner = os.getpid()
        atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == owner else None)
    elif not os.path.isdir(folder):
        raise PolicyError(
            f"{_FOLDER} is {folder!r}, which is not a folder. Create it.", "METRICS", "RETRYKIT"
        )
    # Other workers may share the folder, so the files have this worker's own name.
    # By its place in the pool, a child takes over the file of the one that it replaces.
    name = f"retrykit-{uuid4().hex}"
    in_files: Any = values.MultiProcessValue
    _Counter.value_class = in_files(lambda: f"{name}-{getattr(current_process(), 'index', 'main')}")
    _Counter.files = os.path.join(glob.escape(folder), f"counter_{name}-*.db")


class Endpoint(Collector):
    """Serves the counters, and gauges that `refresh` reads from the stores, so that a scrape does no I/O."""

    def __init__(self, runtime: Runtime, host: str, port: int) -> None:
        self.runtime, self.address = runtime, (host, port)
        self._gauges: list[GaugeMetricFamily] = []
        self._server: Any = None

    def collect(self) -> Iterator[Metric]:
        merge: Any = multiprocess.MultiProcessCollector.merge
        return iter([*merge(glob.glob(_Counter.files)), *self._gauges])

    def refresh(self) -> float:
        self._server, started = self._server or self._serve(), time.monotonic()
        try:
            self._gauges = self._read()
        except Exception:
            self._gauges = []  # absent, rather than stale
            raise
        return max(_REFRESH, 20 * (time.monotonic() - started))

    def _serve(self) -> Any:
        registry = CollectorRegistry()
        registry.register(self)
        server = start_http_server(self.address[1], self.address[0], registry)
        logger.info("Serving metrics on %s:%s", *self.address)
        return server

    def _read(self) -> list[GaugeMetricFamily]:
        backlog, known = measure_backlog(self.runtime), policies_by_breaker(self.runtime)
        states = GaugeMetricFamily("retrykit_breakers", "Breakers in each state.", labels=["name", "state"])
        counts = breakers.counts(self.runtime, known)
        for state in STATES:
            for name in known:
                states.add_metric((name, state), counts[name, state])
            if others := counts[None, state] - sum(counts[name, state] for name in known):
                states.add_metric(("other", state), others)
        runtime = self.runtime
        failed = runtime.failures.failed_causes(None) if runtime.failures else []
        braked = list(paused_batches(runtime)) if runtime.failures else []
        return [
            GaugeMetricFamily(
                "retrykit_failed_jobs", "Rows that are failed.", sum(group.jobs for group in failed)
            ),
            GaugeMetricFamily("retrykit_paused_batches", "Requeues that have braked.", len(braked)),
            GaugeMetricFamily(
                "retrykit_pauses", "Pauses in force.", sum(each.is_on for each in pauses(runtime))
            ),
            GaugeMetricFamily("retrykit_waiting_jobs", "Jobs parked until their next run.", backlog.waiting),
            GaugeMetricFamily("retrykit_held_jobs", "Jobs that guards and pauses hold.", backlog.held),
            GaugeMetricFamily(
                "retrykit_lateness_seconds", "How overdue the longest due job is.", backlog.lateness
            ),
            states,
            *_of_the_fleet(Fleet(runtime)),
        ]


def _of_the_fleet(fleet: Fleet) -> Iterator[GaugeMetricFamily]:
    """A figure that is not known has no sample."""
    queues, workers = {each.name: each for each in fleet.queues}, {each.name: each for each in fleet.workers}
    flows = {name: flow for name, queue in queues.items() if (flow := fleet.flow(queue))}

    def gauge(
        name: str, text: str, things: dict[str, Any], value_of: Callable[[Any], Any]
    ) -> GaugeMetricFamily:
        family = GaugeMetricFamily(f"retrykit_{name}", text, labels=[name.partition("_")[0]])
        for label, thing in things.items():
            if (value := value_of(thing)) is not None:
                family.add_metric([label], float(value))
        return family

    yield gauge("queue_length", "Jobs that have not begun.", queues, lambda queue: queue.length)
    yield gauge("queue_oldest_seconds", "The age of its oldest job.", queues, lambda queue: queue.oldest)
    yield gauge("queue_in_per_minute", "Jobs that came in the last minute.", flows, lambda flow: flow.jobs_in)
    yield gauge(
        "queue_out_per_minute", "Jobs that left in the last minute.", flows, lambda flow: flow.jobs_out
    )
    yield gauge(
        "queue_readers",
        "Its known readers.",
        queues,
        lambda queue: len(queue.readers) + (queue.other_readers or 0),
    )
    yield gauge(
        "worker_alive_seconds", "The time since it started.", workers, lambda worker: worker.alive_for
    )
    yield gauge("worker_slots", "How many jobs it can run at once.", workers, lambda worker: worker.slots)
    yield gauge(
        "worker_slots_in_use", "Jobs that it is running.", workers, lambda worker: worker.slots_in_use
    )
    yield gauge(
        "worker_longest_run_seconds",
        "The age of its oldest running job.",
        workers,
        lambda worker: max((job.seconds for job in worker.running), default=0),
    )
    yield gauge("worker_stuck", "1 if its main loop has stopped.", workers, has_stopped)
