"""How a child tells the main process what to count for the trends: along with the run's duration, at no cost."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from celery_retrykit.execution.outcomes import GaveUp, Retrying, Succeeded
from celery_retrykit.execution.run import Run
from celery_retrykit.stores.trends import GIVE_UP, LAST_ATTEMPT, RETRY


class _Marked(float):
    kind: int


def marked(answer: Any, run: Run) -> Any:
    """The tracer's answer. A failure that has a row was counted with that."""
    outcome, context = run.outcome, run.executor.context
    if isinstance(outcome, Succeeded) and outcome.error is None and context.attempt > 1:
        kind = min(context.attempt, LAST_ATTEMPT)
    elif isinstance(outcome, Retrying) and context.attempt > run.job.envelope.attempt:
        kind = RETRY
    elif (
        context.reason
        and isinstance(outcome, GaveUp | Succeeded)
        and not (outcome.row and outcome.row.ending.error)
    ):
        kind = GIVE_UP
    else:
        return answer
    seconds = _Marked(answer.runtime or 0)
    seconds.kind = kind
    return answer._replace(runtime=seconds)


def hearing(on_success: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the method of a Request by which the pool gives it any answer of the tracer's."""

    @wraps(on_success)
    def hear(request: Any, answer: tuple[int, Any, Any], **options: Any) -> Any:
        if type(seconds := answer[2]) is _Marked:
            request.trends.count(request.name, seconds.kind)
            answer = (*answer[:2], float(seconds))
        return on_success(request, answer, **options)

    return hear
