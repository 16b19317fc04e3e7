"""Celery's ways to send a job. Where one is to be kept safe, Celery makes its message, and a recorder takes it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from enum import Enum, auto
from functools import cache, partial
from typing import Any
from uuid import uuid4

from celery import Celery, Task, canvas
from celery.app.control import Control
from celery.utils.functional import maybe_list

from celery_retrykit.caller import chords, deferring, ordered, results, tracked_sends, unique
from celery_retrykit.caller.choice import has_an_outboxed_member, is_for_another_broker, is_outboxed, order_of
from celery_retrykit.caller.recording import record
from celery_retrykit.caller.wrapping import wrap
from celery_retrykit.execution.run import active_run
from celery_retrykit.log import warn_rarely
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.sending.message import Fallback, OutgoingMessage
from celery_retrykit.sending.submit import Follows, submit
from celery_retrykit.sending.transactions import transactions
from celery_retrykit.waiting.cancelling import revoke_if_parked

#: Of `send_task`, after the name.
_PARAMETERS = list(inspect.signature(Celery.send_task).parameters)[2:]
#: A job with one of these is awaited by others, or goes on from an earlier attempt. It is no duplicate.
#: Each step of a canvas has a `reply_to` from the start.
_NEVER_A_DUPLICATE = ("chain", "chord", "group_id", "link", "reply_to", "retries")


class _Within(Enum):
    """The call of Celery's that has led to `send_task`, where that matters."""

    #: A canvas that goes through the outbox.
    CANVAS = auto()
    #: `retry` or `replace`, whose exception would roll back a transaction, and the job's next message with it.
    RETRY_OR_REPLACE = auto()
    #: An `_on_commit` form, which follows the default database's transaction whatever others are open.
    ON_COMMIT = auto()


_FOLLOWS: dict[_Within | None, Follows] = {
    _Within.RETRY_OR_REPLACE: Follows.NO_TRANSACTION,
    _Within.ON_COMMIT: Follows.DEFAULT_DATABASE,
}
_within: ContextVar[_Within | None] = ContextVar("retrykit_within", default=None)


@cache
def intercept() -> None:
    results.install()
    chords.install()
    wrap(Celery, "send_task", _send_task)
    wrap(Task, "apply_async", _apply_async)
    wrap(Control, "revoke", _revoke)
    for name in ("retry", "replace"):
        wrap(Task, name, _retry_or_replace)
    for kind in (canvas.group, canvas._chain, canvas._chord):
        wrap(kind, "apply_async", _apply_canvas)
    deferring.watch(_deferring_apply_async)
    with suppress(ImportError):
        from celery.contrib.django.task import DjangoTask

        wrap(
            DjangoTask,
            "delay_on_commit",
            lambda task, own, /, *a, **k: on_commit(task, own, task.delay, a, k),
        )
        wrap(
            DjangoTask,
            "apply_async_on_commit",
            lambda task, own, /, *a, **k: on_commit(task, own, task.apply_async, a, k),
        )


def on_commit(task: Task, later: Callable[..., Any], now: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`submit` waits for the commit too, and what it stores outlives this process."""
    if not _is_submitted(task):
        return later(*args, **kwargs)
    with _inside(_Within.ON_COMMIT):
        return now(*args, **kwargs)


def _deferring_apply_async(task: Task, own: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    if not _is_submitted(task) or deferring.defers_unsafely(type(task)):
        return own(*given, **options)
    with _inside(_within.get() or _Within.ON_COMMIT), transactions().callbacks_called_at_once():
        return own(*given, **options)


def _is_submitted(task: Task) -> bool:
    if task.app.conf.task_always_eager:
        return False
    runtime = get_runtime(task.app)
    return is_outboxed(runtime, task.name) or bool(unique.spec_for(runtime, task.name))


def _send_task(app: Celery, own: Callable[..., Any], /, name: str, *given: Any, **options: Any) -> Any:
    runtime, within, send_step = get_runtime(app), _within.get(), _next_step(app)
    spec = None if within is _Within.RETRY_OR_REPLACE else unique.spec_for(runtime, name)
    outboxed = within is _Within.CANVAS or is_outboxed(runtime, name)
    if given and runtime.tracks_jobs:
        options, given = options | dict(zip(_PARAMETERS, given, strict=False)), ()
    if header := tracked_sends.header_for(runtime, name, options):
        options["headers"] = {**(options.get("headers") or {}), **header}
        own = partial(tracked_sends.send_and_note, runtime, own)
    if not (send_step or spec or outboxed):
        return own(name, *given, **options)
    options |= zip(_PARAMETERS, given, strict=False)
    follows = _FOLLOWS.get(within, Follows.EVERY_DATABASE)
    if is_for_another_broker(runtime, options):
        return _leave_to_celery(runtime, partial(own, name), options, follows)
    options |= {"connection": None, "publisher": None}

    if spec and not any(map(options.get, _NEVER_A_DUPLICATE)):
        try:
            if key := unique.key_for(runtime, name, spec, options):
                return unique.send(runtime, key, follows, name, own, options)
        except Exception as error:
            if send_step is None:
                raise
            warn_rarely("Cannot tell whether a job's next step is unique, so it is sent", error)
    # A hook may open a transaction of its own. Celery names the parent of the steps that it sends.
    if send_step and not (outboxed and transactions().open() and not options.get("parent_id")):
        fallback, send = Fallback.OUTBOX if order_of(runtime, name) else Fallback.PARKING, send_step
    elif outboxed:
        fallback, send = Fallback.OUTBOX, partial(submit, runtime, follows=follows)
    else:
        return _leave_to_celery(runtime, partial(own, name), options, follows)
    result, message = record(runtime, partial(own, name, **options), fallback)
    if message:
        send(ordered.with_its_turn(runtime, name, message, options))
    return result


def _leave_to_celery(
    runtime: Runtime, send_task: Callable[..., Any], options: dict[str, Any], follows: Follows
) -> Any:
    """An `_on_commit` form has counted on `submit` to wait for the commit."""
    if follows is not Follows.DEFAULT_DATABASE:
        return send_task(**options)
    task_id = options.get("task_id") or str(uuid4())
    transactions().after_commit(partial(send_task, **options | {"task_id": task_id}), ["default"])
    return runtime.app.AsyncResult(task_id)


def _next_step(app: Celery) -> Callable[[OutgoingMessage], object] | None:
    run = active_run.get()
    return run.job.mode.send_step if run and run.outcome and run.job.runtime.app is app.amqp.app else None


def _apply_async(task: Task, own: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    if not (_runs_at_the_commit(task.app) and is_outboxed(get_runtime(task.app), task.name)):
        return own(*given, **options)
    task_id = given[2] if len(given) > 2 else options.get("task_id")
    task_id = task_id or str(uuid4())
    options |= zip(
        ("args", "kwargs", "task_id", "producer", "link", "link_error", "shadow"), given, strict=False
    )
    transactions().after_commit(partial(own, **options | {"task_id": task_id}))
    return task.AsyncResult(task_id)


def _apply_canvas(signature: Any, own: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    if _next_step(signature.app) is None and not has_an_outboxed_member(
        get_runtime(signature.app), signature
    ):
        return own(*given, **options)
    if _runs_at_the_commit(signature.app):
        transactions().after_commit(partial(own, *given, **options))
        return signature.freeze()
    if signature.app.conf.task_always_eager:
        return own(*given, **options)
    with results.putting_off(), _inside(_within.get() or _Within.CANVAS):
        return own(*given, **options)


def _retry_or_replace(task: Task, own: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    with _inside(_Within.RETRY_OR_REPLACE):
        return own(*given, **options)


def _revoke(control: Control, own: Callable[..., Any], /, task_id: Any, *given: Any, **options: Any) -> Any:
    runtime, task_ids = get_runtime(control.app), [str(each) for each in maybe_list(task_id) or ()]
    unique.note_revoked(runtime, task_ids)
    revoke_if_parked(runtime.detached, task_ids)
    return own(task_id, *given, **options)


def _runs_at_the_commit(app: Celery) -> bool:
    return bool(app.conf.task_always_eager and not _within.get() and transactions().will_commit())


@contextmanager
def _inside(within: _Within) -> Iterator[None]:
    token = _within.set(within)
    try:
        yield
    finally:
        _within.reset(token)
