"""Eager mode: the local runner, with Celery's own `apply` making each call of the task."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from celery import Task
from celery.app.task import Context
from celery.result import EagerResult
from kombu.exceptions import EncodeError

from celery_retrykit.execution import coroutines
from celery_retrykit.execution.cover import cover_of, is_protected
from celery_retrykit.execution.job import Arguments, Job, Mode
from celery_retrykit.execution.local import LocalEnd, run_locally
from celery_retrykit.execution.local_progress import LocalProgress
from celery_retrykit.execution.outcomes import CeleryFailed, GaveUp
from celery_retrykit.execution.run import Run, active_run
from celery_retrykit.guards.kinds import KINDS
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import HEADER
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.sending.transactions import transactions
from celery_retrykit.stores.progress import Entry
from celery_retrykit.task.protection import adopt

#: A job whose policy sets no limit gives up after this many attempts.
MOST_ATTEMPTS = 1000

#: Celery's own `Task.apply`, bound to the task.
ApplyOnce = Callable[..., EagerResult]


class UnderTheFixture:
    """While a test has the `retrykit` fixture and the database, a job that gives up gets its row, as on a worker."""

    is_on = False

    @classmethod
    def keeps_rows(cls, runtime: Runtime) -> bool:
        return cls.is_on and runtime.database is not None and runtime.database.can_be_written_by_a_test()


def apply(
    task: Task,
    apply_once: ApplyOnce,
    /,
    args: Any = None,
    kwargs: Any = None,
    *positional: Any,
    **options: Any,
) -> EagerResult:
    """A plain task that has no policy is left to Celery, so that PROTECT changes nothing in a project's tests."""
    run = active_run.get()
    is_left_alone = cover_of(task).is_as_stock and not UnderTheFixture.keeps_rows(get_runtime(task.app))
    if is_left_alone or (run and run.job.task.name == task.name and not run.executor.has_begun):
        return apply_once(args, kwargs, *positional, **options)
    options = (
        dict(zip(("link", "link_error", "task_id", "retries", "throw"), positional, strict=False)) | options
    )
    throw, given = options.pop("throw", None), (list(args or ()), dict(kwargs or {}))
    job = new_job(get_runtime(task.app), task, given, options)
    end, result = run_eagerly(job, apply_once, options, given, _most_attempts(job))
    if result.failed() and (task.app.conf.task_eager_propagates if throw is None else throw):
        raise end.outcome.error or result.result
    return result


def replay(runtime: Runtime, task: Task, envelope: Envelope) -> None:
    """Run a message here, in place of publishing it."""
    args, kwargs, embed = envelope.payload(trusted=True)
    options = {"link": embed.get("callbacks"), "link_error": embed.get("errbacks")}
    options["headers"] = Context(envelope.headers).headers  # those that are not Celery's own
    if is_protected(task):
        job = Job.of(runtime, task, envelope, _mode(runtime, _stored_entries(runtime, envelope)))
        run_eagerly(job, partial(Task.apply, task), options, (args, kwargs), _most_attempts(job))
    else:
        task.apply(args, kwargs, task_id=envelope.task_id, throw=False, **options)


def new_job(
    runtime: Runtime, task: Task, given: Arguments, options: dict[str, Any], entries: Iterable[Entry] = ()
) -> Job:
    mode = _mode(runtime, entries)
    task_id = options.pop("task_id", None) or str(uuid4())
    try:
        return Job.of(runtime, task, compose(task, task_id, *given, **options), mode)
    except EncodeError:
        bare = compose(task, task_id, (), {}, **options | {"link": None, "link_error": None})
        return replace(Job.of(runtime, task, replace(bare, body=b""), mode), unencoded=given)


def run_eagerly(
    job: Job,
    apply_once: ApplyOnce,
    options: dict[str, Any],
    given: Arguments,
    most_attempts: int | None = None,
) -> tuple[LocalEnd, EagerResult]:
    """The first attempt gets the caller's own objects, as in Celery. Later ones get fresh copies."""
    result: EagerResult = None
    adopt(job.task)

    def call_task(run: Run) -> CeleryFailed | None:
        nonlocal result
        envelope = run.job.envelope
        headers = {**(options.get("headers") or {}), HEADER: run.job.header.dump()}
        this = {
            "task_id": envelope.task_id,
            "retries": envelope.attempt - 1,
            "headers": headers,
            "throw": False,
        }
        result = apply_once(*(given if result is None else run.job.arguments()), **options | this)
        return (
            CeleryFailed(result.result) if result.failed() and not isinstance(run.outcome, GaveUp) else None
        )

    run_all = partial(run_locally, job, call_task, most_attempts)
    # The whole job leaves the caller's event loop, in which Django would refuse to write its row.
    end = coroutines.off_the_loop(run_all) if coroutines.is_async(job.task) else run_all()
    return end, result


def _stored_entries(runtime: Runtime, envelope: Envelope) -> list[Entry]:
    header = envelope.header()
    return (
        runtime.progress.read(header.identity)
        if runtime.progress and (header.saved or header.is_behind)
        else []
    )


def _mode(runtime: Runtime, entries: Iterable[Entry] = ()) -> Mode:
    return Mode(
        guards={g.kind: runtime.local_guards[g.kind] for g in KINDS if g.applies_eagerly},
        send=None,
        progress=LocalProgress(entries, transactions().will_commit()),
    )


def _most_attempts(job: Job) -> int | None:
    return MOST_ATTEMPTS if job.policy.max_attempts is None and job.policy.max_elapsed is None else None
