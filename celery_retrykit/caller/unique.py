"""Sending a unique job: its key and its message are stored together, or the job that has the key is found."""

import json
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from celery_retrykit.caller.choice import known_tasks
from celery_retrykit.caller.posting import can_join, off_the_event_loop, send_once_committed
from celery_retrykit.caller.transactions import after_commit, open_transactions
from celery_retrykit.capture import digest
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.guards.gate import key_text, key_value
from celery_retrykit.jobs import revocations
from celery_retrykit.jobs.outbox import Letter, send_parked
from celery_retrykit.jobs.signatures import ANY_ARGUMENTS, own_policy, signature_of
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.header import UniqueKey
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.policy.guards import UniqueSpec
from celery_retrykit.runtime import HOW_TO_STORE, Runtime
from celery_retrykit.stores.redis_unique import RedisUniqueKeys
from celery_retrykit.stores.unique import Holder

_MOST_TRIES = 50
_UNTIL_WORKERS_KNOW = 60.0


#: Makes the job's message, under the task id that it is given or else under its own.
Write = Callable[[str | None], Letter]


def spec_for(runtime: Runtime, name: str) -> UniqueSpec | None:
    settings, task = runtime.settings, known_tasks(runtime).get(runtime.settings.ALIASES.get(name, name))
    if task is None:
        return settings.registry.unique_for(name, None) if name in settings.TASKS else None
    has_policy = cover_of(task, settings).has_policy
    return settings.registry.unique_for(task.name, own_policy(task)) if has_policy else None


def key_for(
    runtime: Runtime, name: str, spec: UniqueSpec, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str | None:
    """None for a job that lacks a key, and so is no other's duplicate."""
    task = runtime.task_named(name)
    signature = signature_of(task) if task else ANY_ARGUMENTS
    if spec.key is None:
        bound = signature.bind_partial(*args, **kwargs)
        bound.apply_defaults()
        # Not by `str`, which can be the same for two different objects.
        text = json.dumps(bound.arguments, sort_keys=True, default=lambda value: pickle.dumps(value, 4).hex())
    elif task is None and args and isinstance(spec.key, str) and spec.key not in kwargs:
        problem = f"this process has not imported the task, so pass {spec.key!r} by name."
        raise PolicyError(problem, "unique", f"Task {name!r}")
    else:
        text = key_text(key_value(spec.key, signature, args, kwargs)) or ""
    return digest(spec.name or (task.name if task else name), text + runtime.scope.suffix) if text else None


def send(runtime: Runtime, spec: UniqueSpec, key: str, write: Write) -> str:
    """Returns the task id of the job that will run."""
    runtime = off_the_event_loop(runtime)
    if open_transactions() and not can_join(runtime):
        # The key cannot be rolled back with this transaction, so it is taken only afterwards.
        if spec.on_conflict == "drop" and runtime.unique_keys and (first := runtime.unique_keys.holder(key)):
            return first.task_id
        letter = write(None)
        after_commit(partial(_send_late, runtime, spec, key, letter))
        return letter.envelope.task_id
    return _send(runtime, spec, key, write)


def note_revoked(runtime: Runtime, task_ids: Iterable[object]) -> None:
    """At once, or a job that is sent before the workers have heard would be merged with the revoked one."""
    try:
        if any(spec_for(runtime, name) for name in {*known_tasks(runtime), *runtime.settings.TASKS}):
            for task_id in task_ids:
                revocations.remember(runtime.detached, str(task_id), _UNTIL_WORKERS_KNOW)
    except Exception as error:
        warn_rarely("Cannot note a revoke; a unique job keeps its key until a worker has heard", error)


def _is_revoked(runtime: Runtime, holder: Holder) -> bool:
    try:
        return bool(revocations.revoked(runtime, [holder.task_id]))
    except Exception as error:
        warn_rarely("Cannot check whether a unique job is revoked", error)
        return False


def _send_late(runtime: Runtime, spec: UniqueSpec, key: str, letter: Letter) -> None:
    def under(task_id: str | None) -> Letter:
        envelope = letter.envelope.renamed(task_id) if task_id else letter.envelope
        return replace(letter, envelope=envelope)

    _send(runtime, spec, key, under)


def _send(runtime: Runtime, spec: UniqueSpec, key: str, write: Write) -> str:
    if (keys := runtime.unique_keys) is None:
        raise PolicyError(f"there is nowhere to keep its keys. {HOW_TO_STORE}", "unique")
    replaces, has_left = spec.on_conflict == "replace", None
    for _ in range(_MOST_TRIES):
        old = keys.holder(key)
        is_live = old and not _is_revoked(runtime, old)
        if old and is_live and not replaces:
            return old.task_id
        # A job that has left the store may have read its data already. The last arguments need a run of their own.
        same = old if old and is_live and old.token and old != has_left else None
        letter = write(same.task_id if same else None)
        header = letter.envelope.header().but(unique=UniqueKey(key=key, ttl=spec.ttl))
        header = header.but(job=same.job) if same else header
        why = "scheduled" if replaces and letter.wait else letter.why
        letter = replace(letter, envelope=letter.envelope.with_headers(header), why=why)
        parked, wait = letter.to_park(runtime)
        new = Holder(header.job, letter.envelope.task_id, parked.token * (why == "scheduled"))
        if keys.take(key, old, new, spec.ttl, parked, wait):
            if open_transactions():
                send_once_committed(runtime, letter, parked)
            elif why != "scheduled":
                store: Any = (
                    keys
                    if isinstance(keys, RedisUniqueKeys)
                    else runtime.database and runtime.database.outbox
                )
                send_parked(runtime, store.hand_over, [(letter, parked)])
            return new.task_id
        has_left = same
    raise RuntimeError("The job was not sent: its unique key keeps changing hands.")
