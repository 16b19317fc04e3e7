"""For your own tests: a task's real policy, with no broker, no store and no waiting."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from celery import Celery, Task
from celery.canvas import Signature

from celery_retrykit.execution.cover import is_protected
from celery_retrykit.execution.local import MOST_RUNS
from celery_retrykit.execution.resuming import values
from celery_retrykit.execution.resuming.kills import KillingProgress, Place
from celery_retrykit.inline.call import skipped_waits
from celery_retrykit.jobs.signatures import signature_of
from celery_retrykit.messages.header import dump_state
from celery_retrykit.operations import exports, replaying
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.exports import StoredJob
from celery_retrykit.policy.progress import Attempt
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.facts import Facts
from celery_retrykit.stores.memory import MemoryFailures
from celery_retrykit.stores.progress import Kind
from celery_retrykit.task import eager
from celery_retrykit.task.plain import follow_settings

Outcome = Literal["succeeded", "recovered", "failed", "discarded"]


@dataclass(frozen=True)
class TaskRun:
    outcome: Outcome
    attempts: int
    #: The seconds between runs, snoozes included.
    waits: list[float]
    result: Any
    #: The error with which the job gave up.
    error: BaseException | None
    #: Why it gave up.
    reason: str | None
    history: tuple[Attempt, ...]
    state: dict[str, Any]
    #: The result of each step that is done, by name.
    steps: dict[str, Any]


def run_task(task: Any, /, *args: Any, **kwargs: Any) -> TaskRun:
    """Take a RetryTask, a protected task, a durable function or a loaded job through all its attempts.

    `headers=` are the message's, unless the task takes such an argument; then give a signature that has them set.

    `die_in=` kills the job once, when a step or an item has done its work and that is not stored yet. `die_after=`
    kills it just after that is stored. Each takes a step's name, a loop's name with an item's index, or a list.
    """
    headers, task_id, stored = None, None, task if isinstance(task, StoredJob) else None
    if stored:
        headers, args, kwargs = stored.headers, *copy.deepcopy((tuple(stored.args), stored.kwargs | kwargs))
        task = replaying.task_of(get_runtime(), stored)
    if isinstance(task, Signature):
        headers, args, kwargs = task.options.get("headers"), (*args, *task.args), task.kwargs | kwargs
        task, task_id = task.type, task.options.get("task_id")
    task = getattr(task, "task", task)
    if not (isinstance(task, Task) and is_protected(task)):
        raise TypeError(
            f"{task!r} is neither a RetryTask nor a durable function, and PROTECT does not cover it."
        )
    if "headers" in kwargs and not _takes(task, "headers"):
        headers = kwargs.pop("headers")
    die_in, die_after = (_places(task, kwargs, name) for name in ("die_in", "die_after"))
    follow_settings(task.app)
    options = {"headers": headers or {}, "task_id": task_id}
    real = get_runtime(task.app)
    runtime = Runtime(real.app, real.settings, real.publisher)
    runtime.failures, runtime.facts = MemoryFailures(), Facts(None)
    runtime.trends = runtime.database = runtime.progress = None
    given = list(args), kwargs
    job = eager.new_job(runtime, task, given, options, stored.progress if stored else ())
    assert job.mode.progress
    store = (
        KillingProgress(job.mode.progress, die_in, die_after) if die_in or die_after else job.mode.progress
    )
    job = replace(job, mode=replace(job.mode, progress=store))
    if stored:
        job = replace(job, header=job.header.but(state=dump_state(stored.state)))
    (job, context, _, waits), result = eager.run_eagerly(job, partial(Task.apply, task), options, given)
    if job.is_last_run and context.reason:
        raise RuntimeError(f"{task.name} is still retrying after {MOST_RUNS:,} runs.")
    if (
        isinstance(store, KillingProgress)
        and (missed := store.die_in + store.die_after)
        and not context.reason
    ):
        raise ValueError(f"{task.name} ended without coming to {missed[0]!r}, so it was not killed there.")
    row = runtime.failures.get(job.header.job)
    if row and eager.UnderTheFixture.keeps_rows(real):
        real.need_failures().save(
            replace(row, revision=0), runtime.failures.message(row.job_id), is_failure=True
        )
    outcome: Outcome = "recovered" if context.reason else "succeeded"
    if row and not result.failed() and row.status == "failed":  # it was rejected
        outcome = "failed"
    elif result.failed():
        outcome = "failed" if row else "discarded"
    return TaskRun(
        outcome=outcome,
        attempts=context.attempt,
        waits=waits,
        result=result.result if result.successful() else None,
        error=context.last_error if context.reason else result.result if result.failed() else None,
        reason=context.reason or (row.reason if row else None),
        history=context.history,
        state=context.state,
        steps={entry.name: values.load(entry.value) for entry in store.read() if entry.kind == Kind.DONE},
    )


@dataclass(frozen=True, kw_only=True)
class LoadedJob(StoredJob):
    def replay(self) -> Any:
        """One attempt, as `retrykit replay` makes it. Returns its result, or raises its error."""
        replayed = replaying.replay(get_runtime(), self)
        if replayed.error:
            raise replayed.error
        return replayed.result

    def run(self) -> TaskRun:
        """All its attempts, as after a requeue."""
        return run_task(self)


def load_job(path: str | Path, id: str | None = None, *, trust_pickle: bool = False) -> LoadedJob:
    """The job in a file that `retrykit export` has written. If it has several, `id` is the start of one's id."""
    if len(jobs := exports.read(path, id, trust_pickle)) > 1:
        raise RequeueError(
            f"{path} has {len(jobs):,} such jobs. Give the id of one, such as {jobs[0].task_id!r}."
        )
    return LoadedJob(**vars(jobs[0]))


def _places(task: Task, kwargs: dict[str, Any], name: str) -> list[Place]:
    given = [] if name in signature_of(task).parameters else kwargs.pop(name, [])
    return given if isinstance(given, list) else [given]


def _takes(task: Task, name: str) -> bool:
    return any(p.name == name or p.kind == p.VAR_KEYWORD for p in signature_of(task).parameters.values())


@contextmanager
def no_waits() -> Iterator[list[float]]:
    """Make `Retrier` and `@retry` skip their waits, which are added to the list that this yields."""
    waits: list[float] = []
    skipped_waits.append(waits)
    try:
        yield waits
    finally:
        skipped_waits.pop()


def reset_guards(app: Celery | None = None) -> None:
    """Forget the guards that are kept in this process: eager tasks' idempotency, and inline ones without Redis."""
    vars(get_runtime(app)).pop("local_guards", None)
