"""A job's attempts in the calling process, one after another, with the clock moved on instead of waiting."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from uuid import uuid4

from celery import Task
from celery.result import EagerResult
from kombu.exceptions import EncodeError

from celery_retrykit.jobs.envelope import Envelope, compose
from celery_retrykit.jobs.header import HEADER
from celery_retrykit.jobs.kit import Kit, get_kit
from celery_retrykit.task.admission import admit
from celery_retrykit.task.run import Run

#: Celery's own `Task.apply`, bound to the task.
ApplyOnce = Callable[..., EagerResult]


class LocalRun(Run):
    """A run inside its caller. Arguments that have no encoding are passed on as they are."""

    def __init__(self, kit: Kit, task: Task, envelope: Envelope, skipped: float, given: Any) -> None:
        super().__init__(kit, task, envelope, skipped)
        self.conclusion.in_worker = False
        self._given = given

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        return super().arguments() if self.envelope.body else self._given

    def _announce(self, envelope: Envelope) -> None:
        """Nothing is published."""


def apply(task: Task, apply_once: ApplyOnce, args: Any, kwargs: Any, options: dict[str, Any]) -> EagerResult:
    throw = options.pop("throw", None)
    for run, result in runs(get_kit(task.app), task, apply_once, args, kwargs, options):  # noqa: B007
        pass
    if result.failed() and (task.app.conf.task_eager_propagates if throw is None else throw):
        raise run.conclusion.error or result.result
    return result


def runs(
    kit: Kit, task: Task, apply_once: ApplyOnce, args: Any, kwargs: Any, options: dict[str, Any]
) -> Iterator[tuple[Run, EagerResult]]:
    """Run each attempt, and yield it."""
    given = list(args or ()), dict(kwargs or {})
    task_id = options.pop("task_id", None) or str(uuid4())
    try:
        envelope = compose(task, task_id, *given, **options)
    except EncodeError:
        bare = {**options, "link": None, "link_error": None}
        envelope = replace(compose(task, task_id, (), {}, **bare), body=b"")
    arguments, skipped = given, 0.0
    while True:
        with LocalRun(kit, task, envelope, skipped, given) as run:
            # The other guards only make a job wait, and waits are skipped here.
            admit(run, {"idempotency": kit.local_guards["idempotency"]})
            headers = {**(options.get("headers") or {}), HEADER: run.header.dump()}
            this = {
                "task_id": task_id,
                "retries": run.context.retry_count,
                "headers": headers,
                "throw": False,
            }
            result = apply_once(*(arguments or run.arguments()), **options | this)
            run.finish(result.result if result.failed() else None)
        yield run, result
        if run.outgoing is None:
            return
        envelope, arguments = run.outgoing.envelope, ()  # type: ignore[assignment]
        skipped += run.context.next_wait or 0
