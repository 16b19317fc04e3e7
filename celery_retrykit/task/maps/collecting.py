"""Waiting for the items of a map that went on as jobs of their own, and putting the results in order."""

from typing import Any, NoReturn

from celery.exceptions import TaskPredicate, TaskRevokedError

from celery_retrykit.capture import digest, rebuild, type_of
from celery_retrykit.execution import workflow
from celery_retrykit.execution.executor import AskedRetry
from celery_retrykit.execution.items import AWAITED, KEPT_WHEN_FINISHED, End, Item, results_of
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.run import Run
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.policy import outcomes
from celery_retrykit.policy.decision import Failure, Reason
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.facts import Erased, Revoked
from celery_retrykit.stores.failures import Status

_SHORTEST_WAIT, _LONGEST_WAIT = 0.1, 30.0


def wait(run: Run, task_name: str, chunk: str, size: int) -> NoReturn:
    """Wait for the items. The job's next message leaves them out, so that each is stored in one place only."""
    kwargs = {"task": {"task": task_name}, "it": [], "chunk": chunk, "size": size}
    envelope = run.job.envelope.with_arguments((), kwargs, trusted=True)
    _look_again(run, envelope.with_headers(kwargsrepr=repr(kwargs), expires=None))


def collect(run: Run, chunk: str, size: int) -> list[Any]:
    """The results, once every item has ended. The job fails with the error of the first item that gave up."""
    runtime, ends = run.job.runtime, []
    if not (stored := runtime.need_items().read(chunk)):
        raise outcomes.GiveUp("The results of its items are no longer stored.")
    if (
        not workflow.continues(run.job.task)
        and AWAITED not in stored
        and not run.job.task.request.ignore_result
    ):
        runtime.need_items().put(chunk, AWAITED, f"{size} {run.job.envelope.task_id}")
    for item in (Item(chunk, number) for number in range(size)):
        text = stored.get(item.entry("end"))
        end = End.load(runtime, text) if text else None
        if end is None or end.error:
            end = _end_by_its_row(runtime, item, end)
        if end is None:
            _look_again(run)
        ends.append(end)
    if error := next((end.error for end in ends if end.error), None):
        _fail(run, *error)
    return results_of(runtime, ends)


def forget_soon(job: Job, chunk: str) -> None:
    for key in (chunk, first_key(job)):
        job.runtime.need_items().expire(key, KEPT_WHEN_FINISHED)


def first_key(job: Job) -> str:
    """Where the name of the job's chunk is stored. An exchange can feed several queues, each with a job of its own."""
    sent_as = job.header.sent_as
    return digest(job.envelope.task_id, sent_as.queue if sent_as else "")


def needs_no_row(error: BaseException) -> bool:
    return getattr(error, "retrykit_needs_no_row", False)


def _end_by_its_row(runtime: Runtime, item: Item, noted: End | None) -> End | None:
    """How an item ended, by its row. It can end without running, and one that gave up may have been requeued since."""
    if row := runtime.need_failures().get(item.job_id):
        if row.status == Status.REQUEUED:
            return None
        if row.status in (Status.FAILED, Status.DISCARDED):
            return noted or End(error=(row.exception_type, row.exception_message))
        return None  # it has succeeded since its end was read
    if noted:
        return noted
    if runtime.facts.known([Revoked(item.task_id), Erased(item.job_id)]):
        return End(error=(type_of(TaskRevokedError()), f"item {item.number} was revoked or erased"))
    return None


def _look_again(run: Run, envelope: Envelope | None = None) -> NoReturn:
    snooze = outcomes.Snooze(min(max(run.executor.context.held / 4, _SHORTEST_WAIT), _LONGEST_WAIT))
    run.executor.ask_for_retry(AskedRetry(Failure(snooze), envelope))
    raise snooze


def _fail(run: Run, kind: str, message: str) -> NoReturn:
    """Fail the map because of an item, which has its own row.

    The map gets a row too only if steps follow it, so that a requeue can resume them.
    """
    error: Any = rebuild(kind, message)
    if isinstance(error, TaskPredicate) or kind.startswith(outcomes.__name__):  # it would steer this job
        error = RuntimeError(f"{kind}: {message}")
    error.retrykit_needs_no_row = not workflow.continues(run.job.task)
    run.executor.ask_for_retry(AskedRetry(Failure(error, final=Reason.GAVE_UP)))
    raise error
