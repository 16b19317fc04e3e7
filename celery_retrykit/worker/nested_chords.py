"""The patch "nested-chords": a chord that fails tells the chord that it is a member of, which Celery leaves waiting."""

import sys
from functools import wraps
from typing import Any

from celery.app.task import Context
from celery.backends.base import Backend

from celery_retrykit.execution.cover import cover_of
from celery_retrykit.execution.run import active_run
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses


def probe() -> None:
    uses(Backend, "chord_error_from_stack", "fail_from_current_stack")
    uses(Backend, "mark_as_failure", "on_chord_part_return")


def install(worker: Worker) -> None:
    if hasattr(fail_chord := Backend.chord_error_from_stack, "tells_outer_chord"):
        return

    @wraps(fail_chord)
    def fail_outwards(backend: Backend, callback: Any, exc: BaseException | None = None) -> Any:
        error, answer = exc or sys.exception(), fail_chord(backend, callback, exc)
        body, options = backend.app.tasks.get(callback.get("task")), callback.options
        member = run.job.task if (run := active_run.get()) else None
        is_ours = any(task is not None and not cover_of(task).is_as_stock for task in (member, body))
        if is_ours and (options.get("chord") or options.get("chain")):
            request = Context(options, id=callback.id, group=options.get("group_id"))
            backend.mark_as_failure(callback.id, error, request=request, call_errbacks=False)
        return answer

    fail_outwards.tells_outer_chord = True  # type: ignore[attr-defined]
    Backend.chord_error_from_stack = fail_outwards
