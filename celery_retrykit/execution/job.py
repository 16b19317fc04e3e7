"""A job as one run finds it, and the mode in which it runs. Nothing here changes during the run."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from celery import Task

from celery_retrykit.capture import rebuild
from celery_retrykit.execution.cover import Cover, cover_of
from celery_retrykit.execution.local_progress import LocalProgress
from celery_retrykit.guards.script import GuardState
from celery_retrykit.jobs.signatures import is_retry_task
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header, Paused, Reservation, load_state
from celery_retrykit.policy.errors import blame
from celery_retrykit.policy.references import load_function
from celery_retrykit.policy.retry_policy import RetryContext, RetryPolicy
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.stores.control_cache import Pause

Arguments = tuple[list[Any], dict[str, Any]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Mode:
    """All that differs between a worker, eager mode and a durable function's caller."""

    guards: Mapping[str, GuardState]
    #: Keeps the job's next message. With None, nothing is published and the waits are skipped.
    send: Callable[[OutgoingMessage], object] | None
    #: Guards can hold the job, and its row is committed by itself, later if need be.
    in_worker: bool = False
    #: Keeps a message that Celery sends once the attempt is over, such as a chain's next step. It never raises.
    send_step: Callable[[OutgoingMessage], object] | None = None
    #: False where a failure goes to the caller as an exception, in place of a row.
    keeps_failures: bool = True
    #: Runs a function once the attempt's work is final, where that is not as soon as the body returns.
    when_final: Callable[[Callable[[], Any]], None] | None = None
    #: False where nothing would read the text of a retry's traceback, which is slow to make.
    reads_tracebacks: bool = True
    #: Keeps the job's steps and loops in place of the store, for a job that runs in its caller.
    progress: LocalProgress | None = None
    #: When the worker got the message, and whether the broker had delivered it before.
    arrived_at: float | None = None
    is_redelivered: bool = False
    is_stopping: Callable[[], bool] = bool
    #: Called when the run first makes progress.
    on_progress: Callable[[], None] | None = None


@dataclass(frozen=True, slots=True)
class Job:
    runtime: Runtime
    task: Task
    cover: Cover
    envelope: Envelope
    header: Header
    policy: RetryPolicy
    mode: Mode
    #: The seconds of waiting that were skipped, which the job's clock is ahead by.
    skipped: float = 0.0
    #: Set once so many runs of this message have died with their worker that the job must give up.
    lost_runs: int = 0
    #: No further run may follow, whatever the policy allows.
    is_last_run: bool = False
    #: Those that its worker knows of, whichever tasks they are for.
    pauses: tuple[Pause, ...] = ()
    #: It has left the header, since this run uses it or gives it back.
    reservation: Reservation | None = None
    #: In eager mode, arguments that have no encoding are passed on as they are.
    unencoded: Arguments | None = None

    @classmethod
    def of(cls, runtime: Runtime, task: Task, envelope: Envelope, mode: Mode) -> "Job":
        cover, header = cover_of(task, runtime.settings), envelope.header()
        if header.is_plain != cover.is_plain:
            header.is_plain = cover.is_plain
        if not mode.in_worker:
            return cls(runtime, task, cover, envelope, header, cover.policy, mode)
        if mode.is_redelivered:
            header.is_behind = True
        if header.turn and (ordered := cover.policy.ordered):
            header.turn.skips = ordered.on_give_up == "skip"
        if reservation := header.reservation:
            envelope = envelope.with_headers(header := header.but(reservation=None))
        if header.pause:
            envelope, header = _after_a_pause(envelope, header, header.pause)
        active = runtime.control_cache.current()
        policy = cover.policy_under(active.changes) if active.overrides else cover.policy
        return cls(
            runtime,
            task,
            cover,
            envelope,
            header,
            policy,
            mode,
            pauses=active.pauses,
            reservation=reservation,
        )

    def now(self) -> float:
        return time.time() + self.skipped

    def arguments(self) -> Arguments:
        """As they were sent, whatever the body did to them."""
        return self.unencoded or self.envelope.payload(trusted=True)[:2]

    def handler(self, name: str) -> Callable[[BaseException], Any] | None:
        """The task's `on_error` or `recover`, as a function of the error alone."""
        if (handler := handler_of(self.task, name)) is None:
            return None

        def call(error: BaseException) -> Any:
            args, kwargs = self.arguments()
            return handler(error, *args, **kwargs)

        return call

    def new_context(self) -> RetryContext:
        """Where the job stood when its message was sent."""
        header, now = self.header, self.now()
        context = RetryContext(self.policy, self.task.name, header.started or now)
        context.task_id, context.attempt = self.envelope.task_id, self.envelope.attempt
        context.expires = None if self.cover.is_as_stock else self.envelope.time_in("expires")
        context.paused = header.paused
        context.known_state, context.is_behind = load_state(header.state), header.is_behind
        context.forgiven = header.forgiven
        context.crashes, context.rule_counts = header.crashes, header.rule_counts
        context.previous_wait, context.history, context.host = (
            header.previous_wait,
            header.history,
            header.host,
        )
        context.held = header.held + (0 if header.held_since is None else max(now - header.held_since, 0))
        if header.history:
            context.last_error = partial(rebuild, header.history[-1].error_type, header.history[-1].message)
        return context

    def real_waits(self) -> dict[int, float] | None:
        """The header's `waited`, given that an attempt begins now."""
        header = self.header
        if not header.history or (last := header.history[-1]).wait is None:
            return header.waited
        waited = self.now() - last.failed_at.timestamp()
        if abs(waited - last.wait) < max(1, last.wait / 20):
            return header.waited
        kept = {each.number for each in header.history}
        return {n: wait for n, wait in (header.waited or {}).items() if n in kept} | {
            last.number: round(waited, 1)
        }

    def next_header(self, context: RetryContext, state: str) -> Header:
        """The reverse of `new_context`, once an attempt is over."""
        return self.header.but(
            started=context.started,
            crashes=context.crashes,
            forgiven=context.forgiven,
            is_behind=context.is_behind,
            held=context.held,
            previous_wait=context.previous_wait,
            rule_counts=context.rule_counts,
            history=context.history,
            host=context.host,
            state=state,
            batch=None,
            place=None,
            hold_receipt=None,
            was_rejected=False,
            not_before=None,
            eta=None,
            may_be_duplicate=False,
            is_drained=False,
            work=None,
        )


def _after_a_pause(envelope: Envelope, header: Header, pause: Paused) -> tuple[Envelope, Header]:
    """Each of the job's clocks has stood still meanwhile."""
    seconds = max(time.time() - pause.since, 0)
    header = header.but(
        pause=None,
        paused=header.paused + seconds * (header.started is not None),
        held_since=header.held_since and header.held_since + seconds,
    )
    expires = pause.expires and datetime.fromtimestamp(pause.expires + seconds, UTC).isoformat()
    return envelope.with_headers(header, expires=expires), header


def handler_of(task: Task, name: str) -> Callable[..., Any] | None:
    if not is_retry_task(task) or (handler := getattr(task, name, None)) is None:
        return None
    with blame(f"Task {task.name!r}", name):
        return load_function(handler)
