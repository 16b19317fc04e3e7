"""The worker, as its patches see it."""

from collections.abc import Callable
from typing import Any

from celery_retrykit.jobs.trends import TrendCounter
from celery_retrykit.runtime import Runtime
from celery_retrykit.ticker import Ticker
from celery_retrykit.worker.pending_writes import PendingWrites


class Worker:
    def __init__(self, runtime: Runtime, consumer: Any) -> None:
        self.runtime, self.consumer = runtime, consumer
        self.writes = PendingWrites(runtime)
        self.trends = TrendCounter(runtime)
        #: They run from the first connection until the shutdown, through outages and a warm shutdown.
        self.tickers: list[Ticker] = [self.writes.ticker]
        #: Called with the consumer's channel, each time that it connects to the broker.
        self.on_connect: list[Callable[[Any], None]] = []
        #: Called with a protected task and its message, if that has an ETA. True says that it is dealt with.
        self.on_eta: list[Callable[[Any, Any], bool]] = []
        #: Called once the tickers have stopped.
        self.on_shutdown: list[Callable[[], None]] = []
