"""Work that a message carries in place of another run of the body.

The main process of a worker runs none of the user's code, and a server can be down just as a job ends. In both
cases the job goes back to the broker with what is left to do, for whichever child receives it.
"""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Discriminator, Field, Tag

from celery_retrykit.capture import ErrorText
from celery_retrykit.text import clean

# These keep the header inside one AMQP frame.
_MESSAGE_LIMIT = 1024
_TRACEBACK_LIMIT = 6 * 1024
_LINKED_LIMIT = 100


class HeaderPart(BaseModel):
    # Fields that a later release adds are carried along untouched.
    model_config = ConfigDict(extra="allow")

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Ending(HeaderPart):
    """How a job ended, as its row is to show it."""

    status: str
    reason: str = ""
    error: ErrorText | None = None
    recover_error: ErrorText | None = None
    #: What `recover` returned, as masked text.
    answer: str = ""
    attempts: int = 0
    holds_chord: bool = False
    linked_ids: list[str] = []
    #: The job failed after its body had succeeded. This ending replaces a row that records the success.
    overrules: bool = False
    #: The job's worker is taken for dead. If it is alive after all, the job's real outcome replaces this one.
    is_presumed: bool = False

    def shortened(self) -> Self:
        return self.but(
            error=self.error and shortened(self.error),
            recover_error=self.recover_error and shortened(self.recover_error),
            linked_ids=self.linked_ids[:_LINKED_LIMIT],
        )


class Report(HeaderPart):
    """How a job ended, as Celery is to report it: an error, or else the result that is in the message's body."""

    error: ErrorText | None = None
    next_steps_sent: bool = False
    #: The job was revoked or cancelled while it was parked.
    is_revoked: bool = False


class _Work(HeaderPart):
    #: The change to the job's row that is still to be written.
    ending: Ending | None = None
    #: How often an outage has put this work off.
    delays: int = 0
    #: How often doing this work has itself killed the process.
    crashes: int = 0


class MarkReference(HeaderPart):
    """The attempt may still be running, and this message stands in for its start mark (tracking/stand_ins.py)."""

    mark: str
    #: The number of the worker that began it.
    owner: int
    #: It has ended, and its worker had to stop before the store was back.
    has_ended: bool = False
    #: Only version 0.2 sets this. The mark was written, so if it is gone, the job has ended.
    is_marked: bool = False


class CrashToJudge(_Work):
    """An attempt killed its process, and the policy has not heard of it yet."""

    crash: ErrorText
    reference: Annotated[MarkReference | None, Field(alias="doubt")] = None
    #: The worker that found the crash has written the row already (tracking/crashes.py).
    has_row: bool = False


class ResultToReport(_Work):
    """The job is over, but its result backend, its chain or its chord does not know."""

    report: Report


class RowToWrite(_Work):
    """The job is over and reported, but the failure store does not know."""

    ending: Ending


def _kind(work: Any) -> str | None:
    fields = work if isinstance(work, dict) else getattr(work, "__dict__", {})
    return next((key for key in ("crash", "report", "ending") if fields.get(key) is not None), None)


Work = Annotated[
    Annotated[CrashToJudge, Tag("crash")]
    | Annotated[ResultToReport, Tag("report")]
    | Annotated[RowToWrite, Tag("ending")],
    Discriminator(_kind),
]


def shortened(error: ErrorText, traceback_limit: int = _TRACEBACK_LIMIT) -> ErrorText:
    message, traceback = clean(error.message, _MESSAGE_LIMIT), clean(error.traceback, traceback_limit)
    return replace(error, message=message, traceback=traceback)
