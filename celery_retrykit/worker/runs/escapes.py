"""Errors that get past Celery's tracer, such as SystemExit, gevent.Timeout and asyncio.CancelledError.

Left to the pool, one would stop the worker or leave its message unsettled. So each counts as a crash of the job,
unless the worker or its pool has raised it on purpose. The class does not tell which it is, since a body can raise any.
"""

import os
import signal
import traceback

from billiard import common
from celery.exceptions import WorkerLostError, WorkerShutdown, WorkerTerminate

from celery_retrykit.capture import ErrorText, capture, message_of, type_of

_WORKER_MODULES = ("celery.apps.worker", "celery.worker.")
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGQUIT") if hasattr(signal, name)]


def crash_or_raise(error: BaseException, main_pid: int) -> ErrorText:
    """The text of the job's crash. Raises if the error is for the pool or the worker to act on."""
    if isinstance(error, Exception):
        return capture(error)
    if os.getpid() == main_pid:
        if _is_the_pools_time_limit(error) or _stops_the_worker(error):
            raise error
    elif common._should_have_exited[0] or type(error) in (SystemExit, KeyboardInterrupt):
        # The child exits, and the pool reports that. The main process might fail to unpickle any other class.
        raise error
    lost = WorkerLostError(f"The run ended with {type_of(error)}: {message_of(error)}")
    return capture(lost.with_traceback(error.__traceback__))


def _is_the_pools_time_limit(error: BaseException) -> bool:
    """A green pool calls the tracer from its `apply_timeout`, which catches the Timeout and reports it."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "apply_timeout" and frame.f_globals["__name__"].startswith("celery."):
            names = frame.f_globals | frame.f_locals
            return isinstance(error, names["Timeout"]) and getattr(error, "seconds", None) == names["timeout"]
    return False


def _stops_the_worker(error: BaseException) -> bool:
    """On the solo and gevent pools a signal's handler runs, and raises, in the middle of a body."""
    if not isinstance(error, WorkerShutdown | WorkerTerminate):  # the pools let no other class stop a worker
        return False
    codes = [getattr(signal.getsignal(number), "__code__", None) for number in _STOP_SIGNALS]
    return any(
        frame.f_code in codes or str(frame.f_globals.get("__name__")).startswith(_WORKER_MODULES)
        for frame, _ in traceback.walk_tb(error.__traceback__)
    )
