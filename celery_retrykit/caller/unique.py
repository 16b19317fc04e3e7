"""A call of `send_task` for a unique job: its key, and the AsyncResult of the job that will run for it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from celery_retrykit.caller import ordered, results
from celery_retrykit.caller.choice import known_tasks, policy_for
from celery_retrykit.caller.recording import record
from celery_retrykit.capture import digest
from celery_retrykit.guards.keys import arguments_text, key_text, key_value, within_tenant
from celery_retrykit.jobs import revocations
from celery_retrykit.jobs.signatures import ANY_ARGUMENTS, signature_of
from celery_retrykit.messages.envelope import tenant_of
from celery_retrykit.messages.header import UniqueKey
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.policy.guards import UniqueSpec
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.message import Fallback
from celery_retrykit.sending.outbox import apart_from_the_sender
from celery_retrykit.sending.submit import Follows, awaited_transactions, submit
from celery_retrykit.waiting.unique_keys import live_holder

_UNTIL_WORKERS_KNOW = 60.0


def spec_for(runtime: Runtime, name: str) -> UniqueSpec | None:
    return policy.unique if (policy := policy_for(runtime, name)) else None


def key_for(runtime: Runtime, name: str, spec: UniqueSpec, options: Mapping[str, Any]) -> UniqueKey | None:
    """None for a job that lacks a key, and so is no other's duplicate."""
    task, args, kwargs = runtime.task_named(name), options.get("args") or (), options.get("kwargs") or {}
    signature = signature_of(task) if task else ANY_ARGUMENTS
    if spec.key is None:
        text = arguments_text(signature, args, kwargs)
    elif task is None and args and isinstance(spec.key, str) and spec.key not in kwargs:
        problem = f"this process has not imported the task, so pass {spec.key!r} by name."
        raise PolicyError(problem, "unique", f"Task {name!r}")
    else:
        text = key_text(key_value(spec.key, signature, args, kwargs)) or ""
    if not text:
        return None
    text = within_tenant(text, tenant_of(options.get("headers") or {})) + runtime.scope.suffix
    key = digest(spec.name or (task.name if task else name), text)
    return UniqueKey(key=key, ttl=spec.ttl, replaces=spec.on_conflict == "replace", is_pending=True)


def send(
    runtime: Runtime,
    key: UniqueKey,
    follows: Follows,
    name: str,
    own: Callable[..., Any],
    options: dict[str, Any],
) -> Any:
    """Returns an AsyncResult. In a transaction, it has the id of this send until the commit."""
    runtime.need_unique_keys()
    is_dropped_at_once = not (key.replaces or awaited_transactions(runtime, follows))
    if is_dropped_at_once and (holder := live_holder(apart_from_the_sender(runtime), key.key)):
        # No message is made, so no signal says that one was published.
        result = (options.get("result_cls") or runtime.app.AsyncResult)(holder.task_id)
        result.ignored = bool(options.get("ignore_result"))
    else:
        result, message = record(
            runtime, partial(own, name, **options | {"add_to_parent": False}), Fallback.OUTBOX
        )
        assert message
        envelope = ordered.in_line(runtime, name, message.envelope, options)  # it takes its turn with its key
        envelope = envelope.with_headers(envelope.header().but(unique=key))
        submit(runtime, replace(message, envelope=envelope, when_judged=partial(_point_at, result)), follows)
    if (parent := runtime.app.current_worker_task) and options.get("add_to_parent", True):
        parent.add_trail(result)
    return result


def _point_at(result: Any, task_id: str) -> None:
    if result.id != task_id:
        results.forget_subscription(result)
        result.id = task_id


def note_revoked(runtime: Runtime, task_ids: Iterable[object]) -> None:
    """At once, or a job that is sent before the workers have heard would be merged with the revoked one."""
    try:
        if any(spec_for(runtime, name) for name in {*known_tasks(runtime), *runtime.settings.TASKS}):
            for task_id in task_ids:
                revocations.remember(runtime.detached, str(task_id), _UNTIL_WORKERS_KNOW)
    except Exception as error:  # Celery's own revoke must still be sent
        report_failure(
            "Cannot store a revoke, so a unique job keeps its key until a worker gets the revoke", error
        )
