"""The patch "gc-freeze": keeps a prefork worker's memory flat while its jobs fail.

A failed attempt leaves a cycle of error, traceback and frames, and a few of those reach the collector's oldest
generation. Python puts off collecting it in proportion to its size, which is mostly what was imported. Then the
collection writes to every object in it, so a process gets its own copy of the pages that it shared: 20 MiB each.
"""

import gc
from typing import Any

from celery import signals
from celery.concurrency.asynpool import AsynPool

from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses


def probe() -> None:
    uses(AsynPool, "_create_worker_process", "worker_before_create_process")


def install(worker: Worker) -> None:
    signals.worker_before_create_process.connect(_set_imports_aside)


def _set_imports_aside(**_: Any) -> None:
    # Before the first fork only: later there are jobs in memory, and what is frozen is never collected.
    signals.worker_before_create_process.disconnect(_set_imports_aside)
    gc.freeze()
    gc.collect()  # only this resets the size that the next collection is timed by
