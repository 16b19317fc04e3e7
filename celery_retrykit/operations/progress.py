"""A job's steps and loops, as people see them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from celery_retrykit.execution.resuming import values
from celery_retrykit.jobs import progress
from celery_retrykit.jobs.signatures import own_secret_names
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.operations.arguments import Arguments
from celery_retrykit.operations.cancelling import current_record
from celery_retrykit.policy.durations import in_words
from celery_retrykit.redaction import Redactor
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row
from celery_retrykit.stores.progress import Entry, Kind, UnreadableProgress
from celery_retrykit.stores.tracked import State
from celery_retrykit.text import count_of, one_line

_MOST_SHOWN = 50
_RESULT_LIMIT = 600
#: A loop that has not saved its place for this many seconds, or for a few of its items, has no pace to go by.
_STANDS_STILL_AFTER = 30.0


@dataclass(frozen=True)
class Line:
    """One step or loop."""

    name: str
    #: "done", "running", "interrupted", "failed" or "stopped".
    state: str
    #: A step's result, or a loop's figures.
    detail: str
    at: float
    #: For a loop.
    done: int | None = None
    total: int | None = None


@dataclass(frozen=True)
class Shown:
    lines: Sequence[Line] = ()
    #: How many earlier steps are left out.
    earlier: int = 0
    #: The name of a step that must run only once, and that began and did not end.
    interrupted: str = ""
    #: That step's run number. A person's decision holds only for this interruption.
    interrupted_run: int = 0
    has_secrets: bool = False
    #: Why the progress cannot be shown.
    trouble: str = ""

    def __bool__(self) -> bool:
        return bool(self.lines or self.trouble)

    def as_text(self) -> Iterator[str]:
        if self.trouble:
            yield self.trouble
        if self.earlier:
            yield count_of(self.earlier, "earlier step")
        for line in self.lines:
            yield f"{line.name}: {line.state}" + (f", {line.detail}" if line.detail else "")


def masked_entries(entries: Sequence[Entry], redactor: Redactor) -> list[Entry]:
    """A step's result is masked as an argument of that name is. The redactor learns their secrets."""
    named = [{entry.name if entry.is_step else "": values.load(entry.value)} for entry in entries]
    for each in named:
        redactor.learn(each)
    shown = []
    for entry, plain in zip(entries, named, strict=True):
        (value,) = (masked := redactor.value(plain)).values()
        text = entry.value if masked == plain else values.dump(value, "A masked value", 2**30)
        shown.append(entry.but(name=redactor.text(entry.name), value=text))
    return shown


def of_message(
    runtime: Runtime, message: bytes, row: Row | None = None, is_running: bool = False, reveal: bool = False
) -> Shown:
    try:
        envelope = runtime.codec.load(message)
        entries = [
            each for each in progress.entries_of(runtime, envelope.header()) if each.kind != Kind.STATE
        ]
    except UnreadableMessage:  # its page says so with its arguments
        return Shown()
    except UnreadableProgress as error:
        return Shown(trouble=str(error))
    if not entries:
        return Shown()
    masked = masked_entries(entries, _redactor(runtime, row, envelope))
    shown, interrupted = (
        entries if reveal else masked,
        None if is_running else progress.interrupted_step(masked),
    )
    # An open loop is shown however many steps have come after it.
    kept = [
        e
        for n, e in enumerate(shown)
        if n >= len(shown) - _MOST_SHOWN or not (e.is_finished or e.kind == Kind.DONE)
    ]
    return Shown(
        [_line(entry, is_running) for entry in kept],
        len(shown) - len(kept),
        interrupted.name if interrupted else "",
        interrupted.run if interrupted else 0,
        masked != entries,
    )


def of_row(runtime: Runtime, row: Row, reveal: bool = False) -> Shown:
    return of_message(
        runtime, runtime.need_failures().message(row.job_id), row, bool(row.running_since), reveal
    )


def of_job(runtime: Runtime, task_id: str) -> Shown:
    """Of a tracked job that has not ended."""
    if (record := current_record(runtime, task_id)) is None or record.state.has_ended or not runtime.database:
        return Shown()
    return of_message(
        runtime, runtime.database.tracked_search.message(record.key), None, record.state == State.RUNNING
    )


def _redactor(runtime: Runtime, row: Row | None, envelope: Envelope) -> Redactor:
    with suppress(UnreadableMessage):
        return Arguments(runtime, row, envelope).redactor
    return runtime.settings.redactor(own_secret_names(runtime, envelope.task_name))


def _line(entry: Entry, is_running: bool) -> Line:
    if entry.kind == Kind.LOOP:
        state = "done" if entry.is_finished else "running" if is_running else "stopped"
        return Line(entry.name, state, _figures(entry, is_running), entry.at, entry.done, entry.total)
    if entry.kind == Kind.DONE:
        result: Any = values.load(entry.value)
        return Line(
            entry.name, "done", "" if result is None else one_line(repr(result), _RESULT_LIMIT), entry.at
        )
    state = "failed" if entry.kind == Kind.FAILED else "running" if is_running else "interrupted"
    return Line(entry.name, state, "", entry.at)


def _figures(loop: Entry, is_running: bool) -> str:
    """Such as '1,200 of 5,000 items, 40 a second, about 1.6 min left'."""
    is_bounded = loop.total is not None and not loop.is_finished
    words = [
        f"{loop.done:,} of {count_of(loop.total or 0, 'item')}" if is_bounded else count_of(loop.done, "item")
    ]
    is_moving = loop.pace and time.time() - loop.at < max(_STANDS_STILL_AFTER, 5 / loop.pace)
    if is_running and is_moving and not loop.is_finished:
        words.append(f"{loop.pace:,.0f} a second" if loop.pace >= 2 else f"{in_words(1 / loop.pace)} each")
        if is_bounded:
            words.append(f"about {in_words(round(((loop.total or 0) - loop.done) / loop.pace))} left")
    return ", ".join(words)
