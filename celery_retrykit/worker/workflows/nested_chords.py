"""The patch "nested-chords": a chord that fails tells the chord that it is a member of, which Celery leaves waiting."""

import sys
from collections.abc import Iterator
from functools import wraps
from typing import Any

import celery
from celery import Celery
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
        body = backend.app.tasks.get(callback.get("task"))
        member = run.job.task if (run := active_run.get()) else None
        is_ours = any(task is not None and not cover_of(task).is_as_stock for task in (member, body))
        for step in _awaited(backend.app, callback) if is_ours else ():
            request = Context(step.options, id=step.id, group=step.options.get("group_id"))
            backend.mark_as_failure(step.id, error, request=request, call_errbacks=False)
        return answer

    fail_outwards.tells_outer_chord = True  # type: ignore[attr-defined]
    Backend.chord_error_from_stack = fail_outwards


def _awaited(app: Celery, body: Any) -> Iterator[Any]:
    """The parts of a failed chord's body that Celery has not finished with. Since 5.7 it looks inside a canvas."""
    if celery.VERSION < (5, 7) and body.subtask_type:
        yield from _steps(app, body)
    elif body.options.get("chord") or body.options.get("chain"):
        yield body


def _steps(app: Celery, part: Any) -> Iterator[Any]:
    part = app.signature(part)
    if part.subtask_type == "chord":
        yield from _steps(app, part.body)
    elif part.subtask_type in ("chain", "group"):
        for member in part.tasks:
            yield from _steps(app, member)
    elif part.id:
        yield part
