"""The patch "chords": each member that returns is noted in retrykit's record of its chord, as well as by Celery."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any

from celery import signals, states
from celery._state import get_current_worker_task
from celery.backends.base import Backend
from celery.backends.redis import RedisBackend

from celery_retrykit.caller.chords import has_a_protected_task
from celery_retrykit.caller.wrapping import wrap
from celery_retrykit.execution.cover import is_protected
from celery_retrykit.execution.outcomes import GaveUp, Succeeded
from celery_retrykit.execution.run import active_run
from celery_retrykit.jobs import chord_counts, chords
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages import canvas
from celery_retrykit.messages.canvas import Ahead, Stamp
from celery_retrykit.outages import is_outage
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.failures import Status
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import has, uses
from celery_retrykit.worker.workflows.chord_backlog import backlog
from celery_retrykit.worker.workflows.chord_returns import Returns, called_errbacks

#: Set while Celery counts a member.
_counting: ContextVar[Returns | None] = ContextVar("retrykit_counting", default=None)


def probe() -> None:
    uses(
        RedisBackend,
        "on_chord_part_return",
        "maybe_signature",
        "delay",
        "chord_error_from_stack",
        "_chord_zset",
    )
    has(RedisBackend, "add_to_chord", "get_key_for_group")


def install(worker: Worker) -> None:
    _wrap(chord_counts.counting_class(worker.runtime.app.backend))
    worker.on_shutdown.append(backlog.write)


@cache
def _wrap(backend: type) -> None:
    wrap(backend, "on_chord_part_return", _on_return)
    wrap(Backend, "chord_error_from_stack", _on_chord_error)
    wrap(RedisBackend, "add_to_chord", _add_to_chord)
    wrap(RedisBackend, "restore_group", _restore_group)
    signals.worker_process_shutdown.connect(backlog.write, weak=False)


def note_wait(runtime: Runtime, task: Any, request: Mapping[str, Any]) -> None:
    """For a job that has not returned. Learn what the stamps of its chords leave out, before the backend forgets it."""
    for ahead in canvas.chords_after(request.get("group"), request):
        if ((stamp := Stamp.of(*ahead)).size is None or stamp.layout == []) and chords.is_kept(runtime):
            try:
                Returns(runtime, task, ahead).open()
            except Exception as error:  # the job goes on whatever becomes of this
                warn_rarely("Cannot store a chord's progress now; it is tried again", error)


def _on_return(
    backend: Any, own: Callable[..., Any], /, request: Any, state: str, result: Any, **more: Any
) -> Any:
    runtime, run = get_runtime(backend.app).detached, active_run.get()
    if not (request.id and request.group and _is_ours(runtime, request)):
        return own(request, state, result, **more)
    task = get_current_worker_task()
    part = chords.part_of(runtime, request.group_index, request.id, state, result)
    if part.error:
        part = part._replace(errbacks=called_errbacks.get() or ())
    returns = Returns(
        runtime,
        task if task and task.backend is backend else runtime.app,
        Ahead(request.group, request.chord),
        sender=part.name(is_nested=False),
        is_requeued=bool(run and run.job.header.generation),
        unwritten=[part],
    )
    is_plain = isinstance(backend, RedisBackend) and not (part.error or returns.is_requeued)
    is_batched, is_news = is_plain and backlog.is_large(request.group), True
    if not is_batched:
        try:
            is_news = returns.write()
            if part.error and (why := _why_it_is_final(task, state)):
                chords.block_all(runtime, canvas.chords_after(request.group, {"chord": request.chord}), why)
        except Exception as error:  # Celery must still hear of the member
            warn_rarely("Cannot store a chord's progress now; it is tried again", error)
            is_news = is_news and not (
                is_outage(error) and run and (returns.is_requeued or run.job.header.work)
            )
    if is_news:
        request.chord, token = _listening_body(returns), _counting.set(returns)
        try:
            own(request, state, result, **more)
        finally:
            request.chord = returns.ahead.body
            _counting.reset(token)
    if is_batched and not returns.has_verdict:
        backlog.add(returns)
    else:
        is_own_success = run and isinstance(run.outcome, Succeeded) and request is run.job.task.request
        backlog.settle(returns, can_be_carried=bool(is_own_success))
    return None


def _is_ours(runtime: Runtime, request: Any) -> bool:
    if active_run.get() or Stamp.of(request.group, request.chord).sent_at:
        return True
    task = runtime.task_named(getattr(request, "task", None) or "")
    return bool(task and is_protected(task)) or has_a_protected_task(runtime, [request.chord])


def _why_it_is_final(task: Any, state: str) -> str:
    """Empty if the failure has a row, whose requeue can still complete the chord."""
    if called_errbacks.get() is not None:  # it comes from a chord inside this one, which has seen to that
        return ""
    if state == states.REVOKED:
        return "A job that it waits for was revoked or cancelled. Only a requeue of that job can complete the chord."
    outcome = run.outcome if (run := active_run.get()) else None
    is_dropped = isinstance(outcome, GaveUp) and not (outcome.row and outcome.row.ending.error)
    if run and run.job.header.work and not (is_dropped and run.job.policy.on_give_up == "discard"):
        row = run.job.runtime.need_failures().get(run.job.header.job)  # an earlier run has written it
        return chords.why_not(row.task_name) if row and row.status == Status.DISCARDED else ""
    if task and (is_dropped or not is_protected(task)):
        return f"A job of {task.name} that it waits for has failed, and was not kept."
    return ""


def _listening_body(returns: Returns) -> Any:
    """The body as Celery gets it. To send it or to fail it only tells us Celery's verdict."""
    body = returns.runtime.app.signature(returns.ahead.body)
    body.delay = lambda results: setattr(returns, "results", results)
    return body


def _on_chord_error(backend: Any, own: Callable[..., Any], /, callback: Any, exc: Any = None) -> Any:
    if returns := _counting.get():
        returns.error = exc
        return None
    return own(callback, exc)


def _restore_group(backend: Any, own: Callable[..., Any], /, *given: Any, **options: Any) -> Any:
    """Celery joins nested results by their ids. It would wait for ever for one that has expired, and would flatten
    them if the list of ids had."""
    saved = own(*given, **options)
    if (returns := _counting.get()) is None:
        return saved

    def join(entry: Any) -> Any:
        if isinstance(entry, list):
            return [join(each) for each in entry]
        meta = backend.get_task_meta(entry, cache=False)
        if meta["status"] == states.SUCCESS:
            return meta["result"]
        raise (
            meta["result"] if isinstance(meta["result"], Exception) else LookupError(f"{entry} has no result")
        )

    layout = canvas.layout_of(saved.results) if saved else returns.layout
    if layout is None:
        return None
    if not layout:
        raise LookupError("The list of the chord's members is gone.")
    return SimpleNamespace(on_ready=lambda: None, supports_native_join=False, join=lambda **_: join(layout))


def _add_to_chord(backend: Any, own: Callable[..., Any], /, group_id: str, result: Any) -> None:
    runtime, task = get_runtime(backend.app).detached, get_current_worker_task()
    if task and task.request.chord and _is_ours(runtime, task.request):
        try:
            chord = Returns(runtime, task, Ahead(group_id, task.request.chord)).open()
            chords.change(runtime, chord, lambda now: replace(now, added=now.added + 1))
        except Exception as error:  # the record learns of it from Celery's count
            warn_rarely("Cannot store a chord's progress now; it is tried again", error)
    own(group_id, result)
