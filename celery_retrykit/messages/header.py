"""The `retrykit` header: what a job carries from one attempt to the next, as one JSON string."""

import json
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Self
from uuid import uuid4

from kombu.utils import json as kombu_json
from pydantic import Field, ValidationError

from celery_retrykit.capture import digest, message_of
from celery_retrykit.messages.routes import Route
from celery_retrykit.messages.work import HeaderPart, Work
from celery_retrykit.policy.outcomes import StateError
from celery_retrykit.policy.progress import Attempt
from celery_retrykit.stores.progress import Unsaved

HEADER = "retrykit"
HEADER_FORMAT = 1
STATE_LIMIT = 16 * 1024
_REDELIVERED_WITHIN = 3600.0


class UniqueKey(HeaderPart):
    key: str
    ttl: float
    #: The id under which the job took the key, if it has another now.
    holder: str | None = None
    #: A later send replaces the job while it waits for its countdown.
    replaces: bool = False
    #: The job does not have the key yet. Whether it is a duplicate is judged once its transaction has committed.
    is_pending: bool = False


class Paused(HeaderPart):
    since: float
    #: The message's own, which it must not have while it is paused.
    expires: float | None = None


class Reservation(HeaderPart):
    """A guard may keep a permit for a job that it has woken. Whoever ends the message uses it, or gives it back."""

    guard: str
    #: The key under which the job was parked.
    key: str


class Turn(HeaderPart):
    """The job's place among the jobs of its key (stores/turns.py)."""

    id: str
    line: str
    #: The later jobs go on if this one gives up.
    skips: bool = False
    #: Set if the job does not go to the end of its line: the time as of which it stands there.
    place: float | None = None


class Header(HeaderPart):
    v: int = HEADER_FORMAT
    job: Annotated[str, Field(pattern=r"^[0-9A-Za-z]{1,32}$", default_factory=lambda: uuid4().hex)]
    #: A digest of the message's task id, since some code copies a task's headers to the tasks that it sends.
    task: str = ""
    generation: Annotated[int, Field(ge=0, lt=2**31)] = 0
    #: The paced requeue that waits to hear of this job's first attempt.
    batch: str | None = None
    started: float | None = None
    crashes: int = 0
    held: float = 0.0
    held_since: float | None = None
    #: Set while a pause holds the job.
    pause: Paused | None = None
    #: The seconds for which pauses have held it since its first attempt.
    paused: float = 0.0
    #: When the job was first held, until it has run. It is its place among the held jobs.
    place: Annotated[float | None, Field(alias="ticket")] = None
    #: Set by the guard that holds the job.
    reservation: Reservation | None = None
    #: A guard may have parked another copy of the job. This names the receipt that tells.
    hold_receipt: str | None = None
    previous_wait: float = 0.0
    rule_counts: tuple[int, ...] = ()
    history: tuple[Attempt, ...] = ()
    #: By the number of the attempt before it, each wait that was much shorter or longer than planned.
    waited: dict[int, float] | None = None
    #: What people have done to the job while it had no row, as entries for the history of one.
    notes: tuple[dict[str, Any], ...] = ()
    #: The server that the latest error was about.
    host: str = ""
    #: `context.state`, in kombu's JSON.
    state: str = "{}"
    #: Where the job was first sent, once a retry has moved it.
    home: Route | None = None
    #: The exchange and routing key by which the job reached its queue. Its later messages go straight there.
    sent_as: Route | None = None
    #: The last run raised `Reject(requeue=True)`, so the task is to see this message as redelivered.
    was_rejected: bool = False
    #: Set when a wait could not be parked, and passes in short hops on the broker instead.
    not_before: float | None = None
    #: The ETA that the task is to see, since a message has none once it has been parked.
    eta: str | None = None
    #: The task is not a RetryTask, so a worker that does not protect it would take any message for a run.
    is_plain: bool = False
    #: Another copy of this message may have begun to run.
    may_be_duplicate: Annotated[bool, Field(alias="is_doubtful")] = False
    #: How many start marks the job has had. It tells each of its messages from the one before.
    marks: int = 0
    #: It was handed back to the broker to wait there, and is not to be parked again.
    is_drained: bool = False
    #: It went through the outbox, which may send it twice.
    is_outboxed: bool = False
    #: The key that the job holds until it ends.
    unique: UniqueKey | None = None
    turn: Turn | None = None
    #: Stands for `job` as the key of the job's progress, if its first message had no job id or it was started afresh.
    progress_key: str | None = None
    #: The number of the last run whose stored progress this header knows of (stores/progress.py).
    saved: int = 0
    #: A later run than that may have saved a state.
    is_behind: bool = False
    unsaved: tuple[Unsaved, ...] = ()
    forgiven: int = 0
    #: By group id, what the result backend could not be told when this message was made. It must be told first.
    chord_sizes: dict[str, int] | None = None
    work: Annotated[Work | None, Field(alias="verdict")] = None

    @classmethod
    def read(cls, raw: object, task_id: str, checksum: Callable[[], int] = int) -> "Header":
        """The header of a message. Whatever is missing or unreadable starts afresh.

        A message with no header gets a new job id at each delivery. So its progress is kept under its task id and the
        `checksum` of its content.
        """
        header = cls._parse(raw) if isinstance(raw, str | bytes) else None
        task = task_digest(task_id)
        if header and header.task == task:
            return header
        return _BLANK.but(task=task, job=secrets.token_hex(16), progress_key=f"{task}{checksum():08x}")

    @property
    def identity(self) -> str:
        """The same for every delivery and every later message of the job, until it is started afresh."""
        return self.progress_key or self.job

    def may_be_a_copy_of(self, job: str, seen_at: float) -> bool:
        """Whether this is the job with that id, given that it has the same identity. A task id can be used again.

        A first message with no job id is taken for a copy if it is redelivered soon after that job was last seen.
        """
        is_redelivered = self.progress_key is not None and self.is_behind and not self.generation
        return job == self.job or (is_redelivered and time.time() - seen_at < _REDELIVERED_WITHIN)

    def in_line(self, line: str, skips: bool, place: float | None = None) -> "Header":
        return self.but(turn=Turn(id=digest(self.identity, line), line=line, skips=skips, place=place))

    @classmethod
    def is_of(cls, raw: str, task_id: str) -> bool:
        """Whether this is the header of a message with that task id, which then has a job id of its own."""
        return (header := cls._parse(raw)) is not None and header.task == task_digest(task_id)

    @classmethod
    def _parse(cls, raw: str | bytes) -> "Header | None":
        try:
            return cls.model_validate_json(raw)
        except ValidationError as error:
            unreadable = {problem["loc"][0] for problem in error.errors() if problem["loc"]}
        with suppress(ValueError, AttributeError):
            fields = json.loads(raw)
            unread = {key: fields.pop(key) for key in unreadable if key in fields}
            header = _PartlyRead.model_validate(fields)
            return header.but(unread=unread) if header.v > HEADER_FORMAT else header
        return None

    def dump(self) -> str:
        rest = self.model_dump_json(by_alias=True, exclude_defaults=True, exclude={"v"})
        return f'{{"v":{self.v},{rest[1:]}'

    def as_copy_on(self, queue: str) -> "Header":
        """An exchange can feed several queues, and each copy is a job of its own."""
        unique = self.unique and self.unique.but(holder=self.unique.holder or self.job)
        progress_key = self.progress_key and digest(self.progress_key, queue)
        return self.but(job=digest(self.job, queue), unique=unique, progress_key=progress_key)

    def requeued(self, **fields: Any) -> "Header":
        """The same job with its state and its progress, and with no attempts behind it."""
        kept = {"v": self.v, "job": self.job, "task": self.task, "state": self.state}
        names = ("sent_as", "is_plain", "unique", "progress_key", "saved", "unsaved")
        turn = self.turn and self.turn.but(place=None)  # if it has lost its place, it goes to the end
        return Header.model_validate((self.model_extra or {}) | kept).but(
            **{name: getattr(self, name) for name in names}, turn=turn, is_behind=True, **fields
        )


_BLANK = Header.model_validate({})


class _PartlyRead(Header):
    """A later release's header. What could not be read is passed on, until this release sets that field."""

    unread: Annotated[dict[str, Any], Field(exclude=True)] = {}

    def but(self, **changes: Any) -> Self:
        fields = Header.model_fields
        changed = {fields[name].alias or name for name in changes if name in fields}
        unread = {key: value for key, value in self.unread.items() if key not in changed}
        return super().but(**{"unread": unread, **changes})

    def dump(self) -> str:
        return json.dumps(self.unread | json.loads(super().dump()), separators=(",", ":"))


def task_digest(task_id: str) -> str:
    return digest(task_id)[:16]


def first_header(task_id: str) -> str:
    """The header of a new job."""
    return f'{{"v":{HEADER_FORMAT},"job":"{uuid4().hex}","task":"{task_digest(task_id)}"}}'


def dump_state(state: dict[str, Any]) -> str:
    if not state:
        return "{}"
    try:
        text: str = kombu_json.dumps(state, separators=(",", ":"))
        kombu_json.loads(text)
    except Exception as error:
        raise StateError(
            f"context.state holds something that JSON cannot: {message_of(error, 200)}"
        ) from error
    if len(text) > STATE_LIMIT:
        raise StateError(
            f"context.state takes {len(text):,} bytes, and the limit is {STATE_LIMIT:,} (16 KiB). "
            "Keep large values elsewhere, and their key in the state."
        )
    return text


def load_state(text: str) -> dict[str, Any]:
    return {} if text == "{}" else dict(kombu_json.loads(text))
