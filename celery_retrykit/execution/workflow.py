"""The chain or chord that a job is part of."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NoReturn

from celery import Task, states
from celery.backends.base import Backend, BaseKeyValueStoreBackend
from celery.exceptions import Ignore

from celery_retrykit.capture import capture
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.canvas import chords_after
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage


def continues(task: Task) -> bool:
    """Whether Celery has something to send once the running job succeeds."""
    request = task.request
    return bool(request.chain or request.callbacks or request.chord)


def in_chord(task: Task) -> bool:
    """Whether a chord waits for the running job, however deeply the job is nested in it."""
    return bool(chords_after(task.request.group, vars(task.request)))


def linked_ids(envelope: Envelope, trusted: bool = True) -> list[str]:
    """The task ids of the later steps of the job's chain."""
    with suppress(UnreadableMessage):
        return [str(task_id) for task_id in _ids(envelope.payload(trusted)[2].get("chain") or ()) if task_id]
    return []


def _ids(steps: Any) -> Iterator[Any]:
    for step in steps:
        if isinstance(step, Mapping):
            yield step.get("options", {}).get("task_id")
            if step.get("subtask_type") == "chord":
                yield from _ids([step.get("kwargs", {}).get("body")])


def fail_alone(task: Task, error: BaseException) -> NoReturn:
    """End the running job as failed without telling its chord, so that the chord does not fail."""
    backend = task.backend
    counter = type(backend).on_chord_part_return
    counts_members = counter is not Backend.on_chord_part_return and (
        counter is not BaseKeyValueStoreBackend.on_chord_part_return or backend.implements_incr
    )
    # Other backends poll the members' states, and would take FAILURE for an answer.
    state = states.FAILURE if counts_members else states.RETRY
    try:
        backend.store_result(
            task.request.id, error, state, traceback=capture(error).traceback, request=task.request
        )
    except Exception as problem:
        warn_rarely("Cannot store the state of a chord's member", problem)
    raise Ignore("gave up; its chord waits for a requeue")
