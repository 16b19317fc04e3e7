"""Celery's ways to send a job. Where one is to be kept safe, Celery makes its message, and a recorder takes it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from enum import Enum, auto
from functools import cache, partial
from typing import Any
from uuid import uuid4

from celery import Celery, Task, canvas
from celery.app.control import Control
from celery.utils.functional import maybe_list

from celery_retrykit.caller import results, unique
from celery_retrykit.caller.choice import has_an_outboxed_member, is_for_another_broker, is_outboxed
from celery_retrykit.caller.posting import post, post_now
from celery_retrykit.caller.transactions import after_commit, is_only_a_test, open_transactions
from celery_retrykit.caller.wrapping import wrap
from celery_retrykit.execution.run import active_run
from celery_retrykit.jobs.outbox import Letter
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.recorder import Recorder
from celery_retrykit.runtime import Runtime, get_runtime

#: Of `send_task`, after the name.
_PARAMETERS = list(inspect.signature(Celery.send_task).parameters)[2:]
#: A job with one of these is awaited by others, or goes on from an earlier attempt. It is no duplicate.
#: Each step of a canvas has a `reply_to` from the start.
_AWAITED = ("chain", "chord", "group_id", "link", "reply_to", "retries")


class _Within(Enum):
    #: A canvas that goes through the outbox.
    CANVAS = auto()
    #: `retry` or `replace`, whose exception would roll back a transaction, and the job's next message with it.
    SUCCESSION = auto()
    #: An `_on_commit` form, which follows the default database's transaction whatever others are open.
    ON_COMMIT = auto()


_within: ContextVar[_Within | None] = ContextVar("retrykit_within", default=None)


@cache
def intercept() -> None:
    results.install()
    wrap(Celery, "send_task", _send_task)
    wrap(Task, "apply_async", _apply_async)
    wrap(Control, "revoke", _revoke)
    for name in ("retry", "replace"):
        wrap(Task, name, _succession)
    for kind in (canvas.group, canvas._chain, canvas._chord):
        wrap(kind, "apply_async", _apply_canvas)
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
    """The outbox waits for the commit too, and outlives this process."""
    if task.app.conf.task_always_eager or not is_outboxed(get_runtime(task.app), task.name):
        return later(*args, **kwargs)
    with _being(_Within.ON_COMMIT):
        return now(*args, **kwargs)


def _send_task(app: Celery, own: Callable[..., Any], /, name: str, *given: Any, **options: Any) -> Any:
    runtime, within, as_step = get_runtime(app), _within.get(), _next_step(app)
    spec = None if within is _Within.SUCCESSION else unique.spec_for(runtime, name)
    outboxed = within is _Within.CANVAS or is_outboxed(runtime, name)
    if not (as_step or spec or outboxed):
        return own(name, *given, **options)
    options |= zip(_PARAMETERS, given, strict=False)
    if is_for_another_broker(runtime, options):
        return own(name, **options)
    options |= {"connection": None, "publisher": None}

    if spec and not any(map(options.get, _AWAITED)):
        try:
            if key := unique.key_for(
                runtime, name, spec, options.get("args") or (), options.get("kwargs") or {}
            ):
                return _send_unique(
                    runtime, partial(own, name), options, partial(unique.send, runtime, spec, key)
                )
        except Exception as error:
            if as_step is None:
                raise
            warn_rarely("Cannot tell whether a job's next step is unique, so it is sent", error)
    # A hook may open a transaction of its own. Celery names the parent of the steps that it sends.
    if as_step and not (outboxed and open_transactions() and not options.get("parent_id")):
        keep = as_step
    elif not outboxed:
        return own(name, **options)
    elif within is _Within.SUCCESSION:
        keep = partial(post_now, runtime)
    else:
        keep = partial(post, runtime, follows="default" if within is _Within.ON_COMMIT else None)
    result, letter = _record(runtime, partial(own, name, **options), is_outboxed=keep is not as_step)
    if letter:
        keep(letter)
    return result


def _send_unique(
    runtime: Runtime, own: Callable[..., Any], options: dict[str, Any], send: Callable[[unique.Write], str]
) -> Any:
    def write(task_id: str | None) -> Letter:
        changes = {"task_id": task_id or options.get("task_id"), "add_to_parent": False}
        _, letter = _record(runtime, partial(own, **options | changes), is_outboxed=True)
        assert letter
        return letter

    result = (options.get("result_cls") or runtime.app.AsyncResult)(send(write))
    result.ignored = bool(options.get("ignore_result"))
    if (parent := runtime.app.current_worker_task) and options.get("add_to_parent", True):
        parent.add_trail(result)
    return result


def _record(runtime: Runtime, send: Callable[..., Any], is_outboxed: bool) -> tuple[Any, Letter | None]:
    """No letter comes of a retry that the running job's executor has kept for itself."""
    recorder = Recorder(runtime.app, runtime.broker.connection)
    with results.putting_off() as put_off:
        result = send(producer=recorder)
    if recorder.envelope is None:
        return result, None
    letter = Letter.recorded(recorder)
    if is_outboxed or put_off.chord_sizes:
        envelope, sizes, put_off.chord_sizes = letter.envelope, put_off.chord_sizes or None, {}
        header = envelope.header().but(is_outboxed=True, eta=envelope.headers.get("eta"), chord_sizes=sizes)
        letter = replace(letter, envelope=envelope.with_headers(header))
    return result, letter


def _next_step(app: Celery) -> Callable[[Letter], object] | None:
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
    after_commit(partial(own, **options | {"task_id": task_id}))
    return task.AsyncResult(task_id)


def _apply_canvas(signature: Any, own: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    if _next_step(signature.app) is None and not has_an_outboxed_member(
        get_runtime(signature.app), signature
    ):
        return own(*given, **options)
    if _runs_at_the_commit(signature.app):
        after_commit(partial(own, *given, **options))
        return signature.freeze()
    if signature.app.conf.task_always_eager:
        return own(*given, **options)
    with results.putting_off(), _being(_within.get() or _Within.CANVAS):
        return own(*given, **options)


def _succession(task: Task, own: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    with _being(_Within.SUCCESSION):
        return own(*given, **options)


def _revoke(control: Control, own: Callable[..., Any], /, task_id: Any, *given: Any, **options: Any) -> Any:
    unique.note_revoked(get_runtime(control.app), maybe_list(task_id) or ())
    return own(task_id, *given, **options)


def _runs_at_the_commit(app: Celery) -> bool:
    return bool(
        app.conf.task_always_eager and not _within.get() and open_transactions() and not is_only_a_test()
    )


@contextmanager
def _being(within: _Within) -> Iterator[None]:
    token = _within.set(within)
    try:
        yield
    finally:
        _within.reset(token)
