"""Where a chord stands, and the row that its body gets when the chord cannot finish."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from celery import states

from celery_retrykit.capture import ErrorText, digest
from celery_retrykit.jobs import chord_counts, rows
from celery_retrykit.jobs.describing import may_open
from celery_retrykit.jobs.outlining import STANDS_FOR
from celery_retrykit.messages import canvas
from celery_retrykit.messages.canvas import Ahead, Signature, Stamp
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage, encode
from celery_retrykit.messages.header import Header, task_digest
from celery_retrykit.messages.routes import route_to
from celery_retrykit.messages.work import Ending
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.chords import Chord, ChordStore, Part, next_revision
from celery_retrykit.stores.failures import Row, RowFilter, Status
from celery_retrykit.stores.index import Asking, Wanted

#: The seconds until the leader first looks at a chord.
FIRST_LOOK = 30.0
#: In the message of a body's row: the group id of its chord.
_BODY_OF = "retrykit_body_of"


class Progress(NamedTuple):
    size: int | None
    succeeded: int
    #: The members that have told the chord of their failure. One that holds the chord has not.
    failed: int
    is_sent: bool
    #: The body has been failed with a ChordError, and its errbacks have been called.
    is_reported: bool
    #: Why it cannot finish.
    obstacle: str


def is_kept(runtime: Runtime) -> bool:
    """Whether retrykit keeps a record of this app's chords."""
    return bool(
        runtime.chords
        and "chords" not in runtime.settings.DISABLE
        and chord_counts.counting_class(runtime.app.backend)
    )


def store_of(runtime: Runtime) -> ChordStore:
    assert runtime.chords
    return runtime.chords


def progress(runtime: Runtime, group_id: str) -> Progress | None:
    """None until a member has returned, and some time after the chord has ended."""
    if not runtime.chords or (chord := runtime.chords.get(group_id)) is None:
        return None
    counts = (chord.members or 0, 0) if chord.is_sent else runtime.chords.count(group_id)
    return Progress(chord.members, *counts, chord.is_sent, chord.is_reported, chord.obstacle)


def member_of(runtime: Runtime, group_id: str) -> Wanted:
    """The term of each job that the chord waits for, at any depth."""
    return Asking(runtime.scope.keyring).fact("chord", group_id)


def rows_of(runtime: Runtime, group_id: str, statuses: tuple[str, ...] = (Status.FAILED,)) -> Iterator[Row]:
    return runtime.need_failures().find(
        RowFilter(arguments=(member_of(runtime, group_id),), statuses=statuses)
    )


def row_of_body(runtime: Runtime, group_id: str) -> Row | None:
    return runtime.need_failures().get(_job_id(group_id))


def _job_id(group_id: str) -> str:
    return digest("the body of", group_id)


def new_record(ahead: Ahead) -> Chord:
    stamp, now = Stamp.of(*ahead), time.time()
    first = next(canvas.steps_in(ahead.body), ahead.body)
    return Chord(
        **stamp._asdict(),
        task_name=first["task"],
        task_id=first["options"].get("task_id") or ahead.group_id,
        due=now + FIRST_LOOK,
        idle_since=now,
    )


def change(runtime: Runtime, chord: Chord, step: Callable[[Chord], Chord | None]) -> Chord | None:
    """Save what `step` makes of the record, starting over if someone else saved first. None if `step` declined."""
    store = store_of(runtime)
    while changed := step(chord):
        if store.save(changed):
            return next_revision(changed)
        chord = store.get(chord.group_id) or replace(chord, revision=0)
    return None


def part_of(runtime: Runtime, position: int | None, task_id: str, state: str, result: Any) -> Part:
    if state == states.SUCCESS:
        return Part(position, task_id, runtime.codec.dump_result(runtime.app.backend.prepare_value(result)))
    kind = result.get("exc_type", "") if isinstance(result, dict) else type(result).__name__
    return Part(position, task_id, error=kind or state)


def put(runtime: Runtime, chord: Chord, parts: list[Part]) -> None:
    keyring, is_nested = runtime.scope.keyring, canvas.is_nested(chord.layout)
    succeeded, failed = (
        {part.name(is_nested): part.dump(keyring) for part in parts if bool(part.error) == has_failed}
        for has_failed in (False, True)
    )
    store_of(runtime).put(chord.group_id, succeeded, failed)


def copy_celerys_count(runtime: Runtime, backend: Any, chord: Chord) -> None:
    """For members that ran without retrykit, and results that a killed process had not written yet."""
    if parts := [
        part_of(runtime, *each) for each in chord_counts.returned(backend, chord.group_id, chord.layout)
    ]:
        known = store_of(runtime).parts(chord.group_id, succeeded=True)
        put(
            runtime, chord, [part for part in parts if part.name(canvas.is_nested(chord.layout)) not in known]
        )


def block(runtime: Runtime, chord: Chord, why: str, body: Signature | None = None) -> None:
    """Note that the chord cannot finish, and give its body a row. Repeating this changes nothing."""
    if chord.is_sent or chord.obstacle:
        return
    error = ErrorText("celery.exceptions.ChordError", f"This step never ran. {why}", cause=Reason.NEVER_RAN)
    ending = Ending(status=Status.FAILED, reason=Reason.NEVER_RAN, error=error)
    rows.record(runtime, _message_of(runtime, chord, body), ending)
    if not change(
        runtime, chord, lambda now: None if now.is_sent else replace(now, obstacle=now.obstacle or why)
    ):
        unblock(runtime, chord.group_id)


def block_all(runtime: Runtime, chords: list[Ahead], why: str) -> None:
    for ahead in chords:
        if (chord := store_of(runtime).get(ahead.group_id) or new_record(ahead)).is_sent:
            return  # it has gone on without this job, and so will the chords around it
        block(runtime, chord, why, ahead.body)


def unblock(runtime: Runtime, group_id: str) -> None:
    """The body has been sent after all."""

    def step(row: Row) -> Row | None:
        is_open = row.status == Status.FAILED
        return rows.with_events(row, rows.event(Status.RESOLVED), status=Status.RESOLVED) if is_open else None

    rows.change(runtime.need_failures(), _job_id(group_id), step)


def why_not(task_name: str, how: str = "discarded") -> str:
    return f"A job of {task_name} that it waits for was {how}."


def note_discard(runtime: Runtime, row: Row, how: str = "discarded") -> None:
    """The chords that wait for this job cannot finish. The leader sees whether their records are still needed."""
    if not is_kept(runtime):
        return
    try:
        envelope = runtime.codec.load(runtime.need_failures().message(row.job_id))
    except UnreadableMessage:
        return
    store, why = store_of(runtime), why_not(row.task_name, how)
    ahead = canvas.chords_ahead(envelope, may_open(runtime, envelope))
    block_all(runtime, ahead, why)
    # A pickle stays closed here, but its headers name the job's own chord.
    nearest = envelope.headers.get(_BODY_OF) or envelope.headers.get("group")
    for group_id in filter(None, {nearest, *(each.group_id for each in ahead)}):
        if (chord := store.get(str(group_id))) and not chord.is_sent:
            if not envelope.is_safe_to_open:
                block(runtime, chord, why)
            change(runtime, chord, lambda now: None if now.is_sent else replace(now, due=0))


def _message_of(runtime: Runtime, chord: Chord, body: Signature | None) -> Envelope:
    """It is never sent. It has no arguments, so it keeps nothing of a job that has been erased."""
    headers: dict[str, Any] = {"id": chord.task_id, "task": chord.task_name, _BODY_OF: chord.group_id}
    workflow = {}
    if body:
        bare = canvas.without_arguments(body)
        options = bare["options"]
        later = bare["kwargs"]["tasks"][:0:-1] if bare["subtask_type"] == "chain" else []
        workflow = {"chain": [*options.get("chain", ()), *later], "chord": options.get("chord")}
        workflow[STANDS_FOR] = bare
        headers["group"] = options.get("group_id") if options.get("chord") else None
    content = encode(((), {}, workflow), "json")
    route = route_to(runtime.app.conf.task_default_queue)
    envelope = Envelope(content[2], content[0], content[1], headers, {}, route)
    return envelope.with_headers(Header(job=_job_id(chord.group_id), task=task_digest(chord.task_id)))
