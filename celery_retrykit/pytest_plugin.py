"""The `retrykit` fixture, which pytest finds by itself."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pytest
from celery.app.task import Context

from celery_retrykit.execution.cover import is_protected
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.sending.outbox import need_database
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.waits import WaitKind
from celery_retrykit.task import eager, plain
from celery_retrykit.testing import TaskRun, no_waits, reset_guards, run_task

#: `run_sent` stops at this many, since a job may send itself for ever.
_MOST_JOBS = 10_000


@dataclass(frozen=True)
class SentJob:
    task_name: str
    task_id: str
    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(frozen=True)
class Harness:
    #: The waits that `Retrier` and `@retry` skipped.
    waits: list[float]

    run = staticmethod(run_task)

    @property
    def sent(self) -> list[SentJob]:
        """The jobs that are in the outbox, oldest first."""
        envelopes = (envelope for _, envelope in _in_the_outbox(get_runtime()))
        return [SentJob(each.task_name, each.task_id, *each.payload(trusted=True)[:2]) for each in envelopes]

    def run_sent(self) -> list[TaskRun]:
        """Take each job out of the outbox and through all its attempts, and then those that it has sent."""
        runtime, runs = get_runtime(), list[TaskRun]()
        while jobs := _in_the_outbox(runtime):
            if len(runs) >= _MOST_JOBS:
                raise RuntimeError(f"The outbox is not empty after {len(runs):,} jobs. Does one send itself?")
            for parked, envelope in jobs:
                need_database(runtime).parking.remove([parked])
                runs.append(_run(runtime, envelope))
        return runs


def _in_the_outbox(runtime: Runtime) -> list[tuple[Parked, Envelope]]:
    store = need_database(runtime).parking
    unsent = sorted(
        (job for job in store.waiting() if job.kind == WaitKind.UNSENT), key=lambda job: job.since or 0
    )
    return [(job, runtime.codec.load(job.message)) for each in unsent if (job := store.peek(each.key))]


def _run(runtime: Runtime, envelope: Envelope) -> TaskRun:
    if (task := runtime.task_named(envelope.task_name)) is None:
        raise LookupError(f"The task {envelope.task_name!r} was sent, but this test has not imported it.")
    args, kwargs, _ = envelope.payload(trusted=True)
    headers = {
        name: value
        for name, value in (Context(envelope.headers).headers or {}).items()
        if not name.startswith("retrykit")
    }
    signature = task.signature(args, kwargs, task_id=envelope.task_id, headers=headers)
    if is_protected(task):
        return run_task(signature)
    ended = signature.apply(throw=False)
    result, error = (None, ended.result) if ended.failed() else (ended.result, None)
    return TaskRun("discarded" if error else "succeeded", 1, [], result, error, None, (), {}, {})


@pytest.fixture
def retrykit(monkeypatch: pytest.MonkeyPatch, pytestconfig: pytest.Config) -> Iterator[Harness]:
    """Run tasks through their policies with no waits, and see the rows and the sends that production would make."""
    reset_guards()
    plain.let_eager_calls_in()
    # Without pytest-django, the database may be the project's real one.
    monkeypatch.setattr(eager.UnderTheFixture, "is_on", pytestconfig.pluginmanager.hasplugin("django"))
    with no_waits() as waits:
        yield Harness(waits)
