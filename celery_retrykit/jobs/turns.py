"""What a job's end does to its turn, and so to the later jobs of its key."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from celery_retrykit.capture import digest
from celery_retrykit.guards.keys import key_text, key_value, within_tenant
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.policy.guards import OrderedSpec
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.turns import NewTurn
from celery_retrykit.text import one_line


def line_of(
    runtime: Runtime,
    spec: OrderedSpec,
    task_name: str,
    tenant: str,
    call: tuple[inspect.Signature, Sequence[Any], Mapping[str, Any]],
) -> str:
    """Raises what the policy's key function raises."""
    key = within_tenant(key_text(key_value(spec.key, *call)) or "", tenant)
    return digest(spec.name or task_name, key, runtime.scope.environment)


def as_new(envelope: Envelope, header: Header) -> NewTurn:
    turn = header.turn
    assert turn
    return NewTurn(
        turn.id, turn.line, header.job, one_line(envelope.task_id, 255), f"{header.task}.", turn.place
    )


def finish(runtime: Runtime, envelope: Envelope, header: Header) -> None:
    """The job has run to its end, and cannot be requeued."""
    if header.turn and runtime.database and runtime.database.turns.finish(as_new(envelope, header)):
        runtime.wake(runtime.database.parking)


def leave(runtime: Runtime, header: Header) -> None:
    """The later jobs are not to wait for this one. If it runs again, it goes to the end of its line."""
    if header.turn and runtime.database:
        runtime.database.turns.remove(header.turn.id)
        wake_first(runtime, header.turn.line)


def give_up(runtime: Runtime, header: Header, fingerprint: str) -> None:
    if header.turn and header.turn.skips:
        leave(runtime, header)
    elif header.turn and runtime.database:
        runtime.database.turns.note_cause(header.turn.id, fingerprint)


def wake_first(runtime: Runtime, line: str) -> None:
    """Whoever ends a turn or parks a job calls this once that is committed. So one sees the other's write."""
    assert runtime.database
    if runtime.database.turns.wake_first(line):
        runtime.wake(runtime.database.parking)
