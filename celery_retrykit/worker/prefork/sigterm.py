"""The patch "child-sigterm": a protected job runs to its end when SIGTERM goes to a worker and its children at once.

That is how systemd stops a service. The child would die in the middle of its body, or between sending a retry and
saying so, which would leave the job with two chains of retries.
"""

import math
import mmap
import os
import signal
import threading
import time
from typing import Any

from billiard import common, pool
from celery import signals

from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import has, uses

#: How long a child waits to hear that the main process has had the signal too.
_WAIT = 1.0
#: A child passes its result on within this long of a job's end.
_HANDING_OVER = 1.0
_IS_STOPPING, _OWN_SIGNAL_AT = 0, 1

#: Two numbers that the main process writes, and its forked children read.
_shared: Any = None
_main_pid = _armed_pid = 0
_busy_until = 0.0


def probe() -> None:
    uses(pool.Worker, "after_fork", "reset_signals")
    has(common, "_shutdown_cleanup")


def install(worker: Worker) -> None:
    global _shared, _main_pid
    _shared, _main_pid = memoryview(mmap.mmap(-1, 16)).cast("d"), os.getpid()
    signals.worker_shutting_down.connect(_note_shutdown)


def own_signal_follows() -> None:
    """The main process is about to stop a job on purpose, and its child is not to hesitate."""
    if _shared is not None:
        _shared[_OWN_SIGNAL_AT] = time.monotonic()


def job_begins() -> None:
    global _busy_until, _armed_pid
    _busy_until = math.inf
    if _shared is not None and os.getpid() not in (_main_pid, _armed_pid):
        _armed_pid, default = os.getpid(), signal.getsignal(signal.SIGTERM)
        if callable(default) and threading.current_thread() is threading.main_thread():
            signal.signal(
                signal.SIGTERM, lambda *args: None if _is_part_of_a_warm_shutdown() else default(*args)
            )


def job_ends() -> None:
    global _busy_until
    _busy_until = time.monotonic() + _HANDING_OVER


def _note_shutdown(how: str, **_: Any) -> None:
    _shared[_IS_STOPPING] = how == "Warm"
    if how != "Warm":
        own_signal_follows()


def _is_part_of_a_warm_shutdown() -> bool:
    began = time.monotonic()
    if began > _busy_until or os.getpid() != _armed_pid:
        return False
    while began - _shared[_OWN_SIGNAL_AT] > _WAIT and time.monotonic() - began < _WAIT:
        if _shared[_IS_STOPPING]:
            return True
        time.sleep(0.01)
    return False
