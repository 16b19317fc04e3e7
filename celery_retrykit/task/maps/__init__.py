"""The job of a `map`, a `starmap` or one of the `chunks`, when its items are calls of a protected task.

It runs the items one after another, as Celery does. An item that is retried or held goes on as a job of its own, and
this job then waits for it, without the items in its message. Each item's start and end are stored, so after a crash
this job goes on where it was.
"""

import secrets
from collections.abc import Sequence
from typing import Any

from celery import Celery

from celery_retrykit.execution.cover import cover_of
from celery_retrykit.execution.items import MAP_TASKS, through_outages
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.run import active_run
from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.policy.outcomes import GiveUp
from celery_retrykit.task.base import RetryTask
from celery_retrykit.task.maps import collecting
from celery_retrykit.task.maps.running import Items

_POLICY = {
    "extends": None,
    # Each crash is blamed on one item, so the job gets further at every attempt.
    "max_attempts": 100,
    "max_crashes": 100,
    "backoff": "1s",
    "max_hold": "30d",
    "redact": ["it"],  # its items have no names, so any value in them may be a secret
    "rules": [{"when": collecting.needs_no_row, "action": "discard"}],
}


def register(app: Celery) -> None:
    """Register the tasks that run maps. Only a worker needs them, since a sender uses Celery's names."""

    def xmap(task: dict[str, Any], it: Sequence[Any], chunk: str = "", size: int = 0) -> list[Any]:
        return _perform(task["task"], [[item] for item in it], chunk, size)

    def xstarmap(task: dict[str, Any], it: Sequence[Any], chunk: str = "", size: int = 0) -> list[Any]:
        try:
            calls = [list(item) for item in it]
        except TypeError as error:
            raise GiveUp("Each item of a starmap or of chunks must be a list of arguments.") from error
        return _perform(task["task"], calls, chunk, size)

    for name, body in zip(MAP_TASKS.values(), (xmap, xstarmap), strict=True):
        if name not in app.tasks:  # a forked child has them already
            app.task(name=name, base=RetryTask, policy=_POLICY, shared=False, lazy=False)(body)


def _perform(task_name: str, calls: list[list[Any]], chunk: str, size: int) -> list[Any]:
    """`chunk` and `size` are given in place of the calls once every item has been begun."""
    run = active_run.get()
    assert run
    job, store = run.job, run.job.runtime.need_items()
    if (task := job.runtime.task_named(task_name)) is None:
        raise GiveUp(f"This worker has no task named {task_name!r}.")
    if chunk:
        results = collecting.collect(run, chunk, size)
    else:
        chunk = _chunk_of(job)
        results = Items(run, task, chunk).run(calls)
        if len(results) < len(calls):
            collecting.wait(run, task_name, chunk, len(calls))
    token = secrets.token_hex(16)
    is_first = through_outages(lambda: store.add(chunk, "finished", token)) == token
    if not (is_first or job.header.generation) and cover_of(task).is_as_stock:
        raise GiveUp("Its message came twice, and what follows it may have been sent already.")
    with unless_down("Cannot shorten the time for which the progress of a finished map is kept"):
        collecting.forget_soon(job, chunk)
    return results


def _chunk_of(job: Job) -> str:
    """The name under which the job's progress is stored. A task id alone will not do, since a sender can reuse it."""
    header, store, fresh = job.header, job.runtime.need_items(), secrets.token_hex(16)
    is_redelivered = (job.task.request.delivery_info or {}).get("redelivered")
    if is_redelivered or header.started or header.generation or header.is_outboxed or header.eta:
        return store.add(collecting.first_key(job), "chunk", fresh)
    store.put(collecting.first_key(job), "chunk", fresh)
    return fresh
