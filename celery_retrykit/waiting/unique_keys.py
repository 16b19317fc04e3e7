"""Judging the first message of a unique job: it takes the key and is parked, or it is merged with the key's holder."""

from dataclasses import replace
from typing import NamedTuple
from uuid import uuid4

from celery_retrykit.jobs import revocations, turns
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.messages.header import Header
from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.unique import Holder
from celery_retrykit.stores.waits import Wait, WaitKind
from celery_retrykit.waiting.parking import parking_key, to_parked

#: A try fails only if another job has taken the key since it was read.
_TRIES = 20


class Verdict(NamedTuple):
    #: Of the job that will run.
    task_id: str
    #: The message and its place in the outbox, if it is to be published.
    unsent: tuple[Envelope, Parked] | None = None


def live_holder(runtime: Runtime, key: str) -> Holder | None:
    holder = runtime.need_unique_keys().holder(key)
    return None if holder and _is_revoked(runtime, holder) else holder


def judge(
    runtime: Runtime, envelope: Envelope, grace: float, is_after_a_commit: bool, sent_at: float | None = None
) -> Verdict:
    """A dispatcher leaves a new message to the caller for `grace` seconds. `sent_at` is given if that was long ago."""
    verdict = _judge(runtime, envelope, grace, is_after_a_commit, sent_at)
    if is_after_a_commit and verdict.task_id != envelope.task_id and runtime.database:
        # The sender has had the message's own task id since before the commit, and may have stored it.
        unique = envelope.header().unique
        runtime.database.merged_sends.add(
            envelope.task_id,
            verdict.task_id,
            envelope.task_name,
            bool(unique and unique.replaces),
            not envelope.headers.get("ignore_result"),
        )
    return verdict


def is_pending(job: Parked, envelope: Envelope) -> bool:
    """Whether this is a unique job from the outbox that its sender has not judged."""
    unique = envelope.header().unique if job.kind == WaitKind.UNSENT else None
    return bool(unique and unique.is_pending)


def _judge(
    runtime: Runtime, envelope: Envelope, grace: float, is_after_a_commit: bool, sent_at: float | None
) -> Verdict:
    keys, header = runtime.need_unique_keys(), envelope.header()
    assert header.unique
    unique, has_left = header.unique.but(is_pending=False), None
    for tries_left in reversed(range(_TRIES)):
        if not tries_left:  # rather one run too many than an error
            unique = unique.but(key=uuid4().hex)
        old = keys.holder(unique.key)
        live = None if old and _is_revoked(runtime, old) else old
        # A job that began before the commit may have read the old data, so the change needs a run of its own.
        if live and not unique.replaces and not (is_after_a_commit and live.is_running):
            return Verdict(live.task_id)
        new = envelope.with_headers(header.but(unique=unique))
        # The same goes for one that has left the store. While it is parked, its message can be replaced.
        if live and unique.replaces and live.token and live.job != has_left:
            new = envelope.with_headers(header.but(unique=unique, job=live.job)).renamed(live.task_id)
            has_left = live.job  # if the key cannot be taken below
            if sent_at and _has_a_later_message(runtime, new, sent_at):
                return Verdict(live.task_id)
        if verdict := _take(runtime, old, new, grace, sent_at):
            return verdict
    raise AssertionError("A new key is always free.")


def _take(
    runtime: Runtime, old: Holder | None, envelope: Envelope, grace: float, sent_at: float | None
) -> Verdict | None:
    header = envelope.header()
    if header.turn:  # a job that replaces another has that one's id, and so its turn
        envelope = envelope.with_headers(header := header.in_line(header.turn.line, header.turn.skips))
    assert header.unique
    wait = Wait(envelope.time_in("eta", runtime.app.timezone) or 0, WaitKind.UNSENT)
    # A job that later sends may replace spends its whole countdown in the store.
    stays = header.unique.replaces and wait.seconds_left > 0
    parked = to_parked(runtime, envelope, replace(wait, kind=WaitKind.SCHEDULED) if stays else wait, stays)
    parked = replace(parked, since=sent_at or parked.since)
    holder = Holder(header.job, envelope.task_id, parked.token if stays else "")
    seconds = wait.seconds_left if stays else max(wait.seconds_left, grace)
    replaced = _replaced_header(runtime, parked) if header.turn and old and old.job == header.job else None
    if not runtime.need_unique_keys().take(
        header.unique.key, old, holder, header.unique.ttl, parked, seconds
    ):
        return None
    if header.turn and runtime.database:
        with unless_down("Cannot take a unique job's turn now; it takes one when it reaches a worker"):
            runtime.database.turns.add(turns.as_new(envelope, header))
            if replaced and replaced.turn and replaced.turn.line != header.turn.line:
                turns.leave(runtime, replaced)
    return Verdict(envelope.task_id, None if stays else (envelope, parked))


def _replaced_header(runtime: Runtime, job: Parked) -> Header | None:
    found = runtime.database.parking.peek(job.key) if runtime.database else None
    return runtime.codec.load(found.message).header() if found else None


def _has_a_later_message(runtime: Runtime, envelope: Envelope, sent_at: float) -> bool:
    found = runtime.database.parking.look_up([parking_key(envelope.header())]) if runtime.database else []
    return any((job.since or 0) > sent_at for job in found)


def _is_revoked(runtime: Runtime, holder: Holder) -> bool:
    with unless_down("Cannot check whether a unique job is revoked"):
        return bool(revocations.revoked(runtime, [holder.task_id]))
    return False
