"""Cancelling a job that is on the broker, and stopping one that is running.

Nothing can take a message out of a queue, so the worker that gets it drops it. Celery's revoke tells the workers that
are running now. The list of cancellations tells those that start later, or that cannot be reached.
"""

from celery_retrykit.jobs import revocations
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.messages.sequence import sequence_after
from celery_retrykit.operations import activity
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.own_buffer import write_own_buffer
from celery_retrykit.operations.waiting import CANCEL, Handler, record_cancel
from celery_retrykit.outages.health import DEADLINE
from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.facts import Revoked
from celery_retrykit.stores.tracked import STAGES, State, record_key
from celery_retrykit.stores.tracked_search import Summary
from celery_retrykit.tracking.remote_control import has_remote_control
from celery_retrykit.waiting.cancelling import parked_keys

STOP = "stopped"


def current_record(runtime: Runtime, task_id: str) -> Summary | None:
    """With what this process has not written yet."""
    if not (runtime.database and runtime.tracks_jobs):
        return None
    write_own_buffer(runtime)
    key = record_key(task_id, runtime.scope.environment)
    return next(iter(runtime.database.tracked_search.look_up([key])), None)


def cancel(runtime: Runtime, task_id: str, by: str = "") -> bool:
    """False if the job is running or has ended, or if it is neither parked nor tracked."""
    if keys := [key for _, key in parked_keys(runtime, task_id)]:
        return any([Handler(runtime, by).cancel(key) for key in keys])  # noqa: C419 (each is cancelled)
    record = current_record(runtime, task_id)
    if record is None or record.state.has_ended or record.state == State.RUNNING:
        return False
    assert runtime.database
    if not (message := runtime.database.tracked_search.message(record.key)):
        return False
    try:
        envelope = runtime.codec.load(message)
    except UnreadableMessage as error:
        raise RequeueError(f"The job cannot be cancelled from here. {error}") from None
    if envelope.header().work:  # it is over, and only has to have that recorded
        return False
    # The row comes first. If the rest fails, the job runs, which is better than a job that is gone with no row.
    record_cancel(runtime, envelope, by, record.about)
    forbid(runtime, record)
    revocations.end(runtime, envelope)
    write_own_buffer(runtime)
    activity.note(runtime, by, CANCEL, f"{record.task_name}[{task_id}]", ref=record.key)
    return True


def stop(runtime: Runtime, task_id: str, by: str = "") -> bool:
    """False if the job is not running. Its worker records the end, since not every pool can end a job."""
    record = current_record(runtime, task_id)
    if record is None or record.state != State.RUNNING:
        return False
    if not has_remote_control(runtime):
        raise RequeueError("This broker has no remote control, so a running job cannot be stopped.")
    runtime.app.control.revoke(task_id, terminate=True)
    forbid(runtime, record)  # in case its message is delivered again
    activity.note(runtime, by, STOP, f"{record.task_name}[{task_id}]", ref=record.key)
    return True


def forbid(runtime: Runtime, record: Summary, tells_the_workers: bool = True) -> None:
    """No worker is to begin a message that the job has now."""
    assert runtime.database
    runtime.database.tracked_search.cancel(record.key, sequence_after(record.version // STAGES))
    if tells_the_workers and has_remote_control(runtime):
        with unless_down(
            "Cannot tell the workers of a cancelled job at once. They read of it in two seconds"
        ):
            runtime.facts.note(Revoked(record.task_id))  # so that a requeue gives the job a new id
            runtime.publisher.within(DEADLINE, lambda: runtime.app.control.revoke(record.task_id))
