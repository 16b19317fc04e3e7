"""Eager mode: the local runner, with Celery's own `apply` making each call of the task."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from celery import Task
from celery.app.task import Context
from celery.result import EagerResult
from kombu.exceptions import EncodeError

from celery_retrykit.execution.cover import cover_of, is_protected
from celery_retrykit.execution.job import Arguments, Job, Mode
from celery_retrykit.execution.local import LocalEnd, run_locally
from celery_retrykit.execution.outcomes import CeleryFailed, GaveUp
from celery_retrykit.execution.run import Run, active_run
from celery_retrykit.guards.kinds import KINDS
from celery_retrykit.messages.compose import compose
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import HEADER
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.task.protection import adopt

#: A job whose policy sets no limit gives up after this many attempts.
MOST_ATTEMPTS = 1000

#: Celery's own `Task.apply`, bound to the task.
ApplyOnce = Callable[..., EagerResult]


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
    if cover_of(task).is_as_stock or (run and run.job.task.name == task.name and not run.executor.has_begun):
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
        job = Job.of(runtime, task, envelope, _mode(runtime))
        run_eagerly(job, partial(Task.apply, task), options, (args, kwargs), _most_attempts(job))
    else:
        task.apply(args, kwargs, task_id=envelope.task_id, throw=False, **options)


def new_job(runtime: Runtime, task: Task, given: Arguments, options: dict[str, Any]) -> Job:
    task_id = options.pop("task_id", None) or str(uuid4())
    try:
        return Job.of(runtime, task, compose(task, task_id, *given, **options), _mode(runtime))
    except EncodeError:
        bare = compose(task, task_id, (), {}, **options | {"link": None, "link_error": None})
        return replace(Job.of(runtime, task, replace(bare, body=b""), _mode(runtime)), unencoded=given)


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

    return run_locally(job, call_task, most_attempts), result


def _mode(runtime: Runtime) -> Mode:
    return Mode(guards={g.kind: runtime.local_guards[g.kind] for g in KINDS if g.applies_eagerly}, send=None)


def _most_attempts(job: Job) -> int | None:
    return MOST_ATTEMPTS if job.policy.max_attempts is None and job.policy.max_elapsed is None else None
