"""The patch "retry-info": Celery copies and formats the frames of each retry's signal, which is a third of its cost."""

from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback
from celery.app import trace
from celery.exceptions import Retry

from celery_retrykit.execution.outcomes import Retrying
from celery_retrykit.execution.run import active_run
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses


def probe() -> None:
    uses(trace.TraceInfo, "handle_retry", "ExceptionInfo")
    uses(ExceptionInfo, "__init__", "type", "tb", "traceback", "internal", "exception")


def install(worker: Worker) -> None:
    trace.ExceptionInfo = _info


def _info(exc_info: Any = None, *args: Any, **options: Any) -> Any:
    run = active_run.get()
    # A signal that the task's own options have raised stays as under Celery alone.
    if not (
        run
        and isinstance(run.outcome, Retrying)
        and not run.outcome.signal
        and exc_info
        and isinstance(signal := exc_info[1], Retry)
    ):
        return ExceptionInfo(exc_info, *args, **options)
    if run.job.mode.reads_tracebacks:
        return ExceptionInfo((exc_info[0], signal, _SHORT), *args, **options)
    info = ExceptionInfo.__new__(ExceptionInfo)
    info.type, info.traceback = exc_info[0], ""
    info.exception = ExceptionWithTraceback(signal, "")
    return info


def _retry() -> Any:
    try:
        raise Retry
    except Retry as signal:
        return signal.__traceback__


#: In place of the frames of Celery's tracer. The error's own are those of the signal's context.
_SHORT = _retry()
