"""Tracking a job that Celery publishes by itself. The send is as it would be, and a copy of its message is noted."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded
from kombu import Producer

from celery_retrykit.caller.choice import is_for_another_broker, known_tasks
from celery_retrykit.caller.wrapping import wrap
from celery_retrykit.execution.cover import next_header
from celery_retrykit.execution.run import active_run
from celery_retrykit.jobs import tracking
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.recorder import Recorder
from celery_retrykit.messages.sequence import SEQUENCE_HEADER, sequence_of
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import Runtime

_sending_for: ContextVar[Runtime | None] = ContextVar("retrykit_sending_for", default=None)


def header_for(runtime: Runtime, name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Empty for a job that is not to be tracked from its send. A task that is not imported here is not."""
    if not runtime.tracks_jobs or (task := known_tasks(runtime).get(name)) is None:
        return {}
    run = active_run.get()
    # `retry` and `replace` keep the id, and their message must come after the one that is running.
    is_same_job = run and run.job.envelope.task_id == options.get("task_id")
    try:
        header = next_header(
            runtime, task, sequence_of(run.job.envelope.headers) if run and is_same_job else 0
        )
    except PolicyError:  # the checks and the workers report that
        return {}
    return {} if header and is_for_another_broker(runtime, options) else header


def send_and_note(runtime: Runtime, send_task: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    _watch_publishing()
    token = _sending_for.set(runtime)
    try:
        return send_task(*given, **options)
    finally:
        _sending_for.reset(token)


@cache
def _watch_publishing() -> None:
    wrap(Producer, "publish", _publish)


def _publish(producer: Producer, own: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    result = own(*given, **options)
    if (runtime := _sending_for.get()) and SEQUENCE_HEADER in (options.get("headers") or ()):
        try:
            (recorder := Recorder(runtime.app, None)).publish(*given, **options)
            assert recorder.envelope
            # kombu has added this header, and this copy is not compressed.
            recorder.envelope.headers.pop("compression", None)
            tracking.note_queued(runtime, recorder.envelope, None, is_first=True)
        except Exception as error:  # the job is sent, so its sender must not hear of a failure
            for cause in (error, *error.args):  # kombu wraps whatever interrupts its encoding
                if isinstance(cause, SoftTimeLimitExceeded):
                    raise cause from None
            warn_rarely("Cannot note a job that was sent, so it is tracked only once a worker has it", error)
    return result
