"""One attempt of a stored job in this process. Nothing comes of it: no row, no result, no handler and no next step."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from celery import Task
from celery.exceptions import Ignore

from celery_retrykit.capture import drop_our_frames
from celery_retrykit.execution.cover import is_protected
from celery_retrykit.execution.executor import Executor
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import LeftToCelery, Outcome
from celery_retrykit.execution.resuming.interruptions import Interruption
from celery_retrykit.execution.run import Run
from celery_retrykit.messages.header import dump_state
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.exports import StoredJob
from celery_retrykit.policy.errors import suggest
from celery_retrykit.runtime import Runtime
from celery_retrykit.task import eager
from celery_retrykit.task.plain import follow_settings
from celery_retrykit.task.protection import adopt, intercept_calls


@dataclass
class Replayed:
    result: Any = None
    error: BaseException | None = None


class _Watching(Executor):
    """Runs the body, and has Celery ignore the rest."""

    replayed: Replayed | None = None

    def admit(self) -> None:
        return None

    def execute(self, body: Callable[[], Any]) -> Outcome:
        self.has_begun = self.is_in_body = True
        try:
            self.replayed = Replayed(result=self.awaited(body()))
        except Interruption as interruption:
            self.replayed = Replayed(error=interruption.args[0])
        except Exception as error:
            drop_our_frames(error)
            self.replayed = Replayed(error=error)
        return LeftToCelery(signal=Ignore())


def task_of(runtime: Runtime, stored: StoredJob) -> Task:
    if (task := runtime.task_named(stored.task_name)) is None:
        known = [name for name in runtime.app.tasks if not name.startswith("celery.")]
        raise RequeueError(
            f"No task here is named {stored.task_name!r}. {suggest(stored.task_name, known)}"[:1000]
        )
    return task


def job_of(runtime: Runtime, stored: StoredJob, attempt: int) -> Job:
    options = {"task_id": stored.task_id, "headers": stored.headers, "retries": attempt - 1}
    job = eager.new_job(
        runtime, task_of(runtime, stored), (stored.args, stored.kwargs), options, stored.progress
    )
    header = job.header.but(state=dump_state(stored.state))
    return replace(job, header=header, envelope=job.envelope.with_headers(header, expires=None))


def replay(runtime: Runtime, stored: StoredJob) -> Replayed:
    follow_settings(runtime.app)
    job = job_of(runtime, stored, stored.attempt)
    task = job.task
    adopt(task) if is_protected(task) else intercept_calls(task.__class__)
    run = Run(job)
    run.executor = watching = _Watching(job)
    options = {
        "task_id": stored.task_id,
        "retries": stored.attempt - 1,
        "headers": stored.headers,
        "throw": False,
    }
    call = functools.partial(Task.apply, task, *copy.deepcopy((stored.args, stored.kwargs)), **options)
    results = []
    run.perform(lambda _: results.append(call()))
    return watching.replayed or Replayed(error=results[0].result or RuntimeError("The task was not called."))
