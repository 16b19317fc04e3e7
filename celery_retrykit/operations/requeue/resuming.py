"""What a person can say of a job's progress as they requeue it. It is saved with the row, in the message."""

from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from celery_retrykit.execution.resuming import values
from celery_retrykit.jobs import progress
from celery_retrykit.messages.header import STATE_LIMIT, Header
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.policy.errors import brief
from celery_retrykit.policy.resuming import StepError
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.progress import Kind, UnreadableProgress, Unsaved

RUN, SKIP = "run", "skip"
PACED_ONLY_RESUMES = "A paced requeue resumes its jobs as they are. Leave out the rate."


@dataclass(frozen=True)
class Resuming:
    #: True forgets the job's steps, loops and state. None resumes too, but nobody has said so.
    afresh: bool | None = None
    #: For a step that was interrupted: RUN it again, or SKIP it since it has happened.
    step: str | None = None
    #: What the skipped step is to return.
    result: Any = None

    def __post_init__(self) -> None:
        if self.step not in (None, RUN, SKIP):
            raise RequeueError(f"An interrupted step can be {RUN!r} or {SKIP!r}, and not {brief(self.step)}.")
        if self.step and self.afresh:
            raise RequeueError("A job that starts afresh has no interrupted step to run or to skip.")
        if self.result is not None and self.step != SKIP:
            raise RequeueError("A result can be given only for a step that is skipped.")

    @property
    def changes_the_message(self) -> bool:
        return bool(self.afresh or self.step)

    @property
    def word(self) -> str:
        """For the row's history."""
        return "afresh" if self.afresh else self.step or ""

    def applied_to(self, runtime: Runtime, header: Header, is_edited: bool) -> Header:
        if self.afresh:
            return header.but(progress_key=uuid4().hex, saved=0, unsaved=(), state="{}")
        try:
            entries = progress.entries_of(runtime, header)
        except UnreadableProgress as error:
            raise RequeueError(str(error)) from error
        if self.step is None:
            if is_edited and self.afresh is None and entries:
                raise RequeueError(
                    "The job has made progress with its old arguments. Say whether it resumes or starts afresh."
                )
            return header
        if (step := progress.interrupted_step(entries)) is None:
            raise RequeueError("It has no interrupted step to run again or to skip.")
        try:
            result = values.dump(self.result, "The result", STATE_LIMIT)
        except StepError as error:
            raise RequeueError(str(error)) from error
        decided = step.but(kind=Kind.DONE if self.step == SKIP else Kind.FAILED, value=result)
        others = (each for each in header.unsaved if each.entry.slot != step.slot)
        return header.but(unsaved=(*others, Unsaved(decided, step.run)))


def typed_result(text: str) -> Any:
    """A result as a person has typed it. An empty text is None."""
    try:
        return values.load(text) if text.strip() else None
    except (ValueError, RecursionError):
        raise RequeueError(
            f'The result must be JSON, such as 42, "ch_123" with its quotes, or {{"id": 7}}. It is {brief(text)}.'
        ) from None
