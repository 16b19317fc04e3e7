"""How a run tells the main process what to count and to track: along with its duration, in the same answer."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from celery_retrykit.execution.outcomes import GaveUp, Succeeded
from celery_retrykit.execution.run import Run
from celery_retrykit.jobs.updates import Update
from celery_retrykit.stores.trends import GIVE_UP


class _Marked(float):
    kind: int | None
    updates: list[Update]


def marked(answer: Any, run: Run, updates: list[Update]) -> Any:
    """The tracer's answer, with the event that the run has announced and its updates to tracked jobs."""
    outcome, kind = run.outcome, run.executor.attempts.counted
    has_no_row = isinstance(outcome, GaveUp | Succeeded) and not (outcome.row and outcome.row.ending.error)
    if kind == GIVE_UP and not has_no_row:  # a give-up that has a row is counted with that
        kind = None
    if kind is None and not updates:
        return answer
    seconds = _Marked(answer.runtime or 0)
    seconds.kind, seconds.updates = kind, updates
    return answer._replace(runtime=seconds)


def hearing(on_success: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the method of a Request by which the pool gives it any answer of the tracer's."""

    @wraps(on_success)
    def hear(request: Any, answer: tuple[int, Any, Any], **options: Any) -> Any:
        if type(seconds := answer[2]) is _Marked:
            if seconds.kind is not None:
                request.event_buffer.count(request.name, seconds.kind)
            if seconds.updates:
                request.jobs_in_hand.finish(request, seconds.updates)
            answer = (*answer[:2], float(seconds))
        return on_success(request, answer, **options)

    return hear
