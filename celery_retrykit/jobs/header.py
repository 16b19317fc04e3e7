"""The `retrykit` header: what a job carries from one attempt to the next, as one JSON string."""

import json
from contextlib import suppress
from typing import Annotated, Any
from uuid import uuid4

from kombu.utils import json as kombu_json
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from celery_retrykit.capture import ErrorText, digest, message_of
from celery_retrykit.policy.context import Attempt
from celery_retrykit.policy.outcomes import StateError

HEADER = "retrykit"
HEADER_FORMAT = 1
STATE_LIMIT = 16 * 1024


class _Part(BaseModel):
    # Fields that a later release adds are carried along untouched.
    model_config = ConfigDict(extra="allow")


class Route(_Part):
    exchange: str = ""
    routing_key: str = ""
    queue: str = ""


class Ending(_Part):
    """How a job ended, as its row is to show it."""

    status: str
    reason: str = ""
    error: ErrorText | None = None
    recover_error: ErrorText | None = None
    attempts: int = 0
    holds_chord: bool = False
    linked_ids: list[str] = []
    #: The job failed after its body had ended well, so this replaces a row that says that it did.
    overrules: bool = False


class Report(_Part):
    """How a job ended, as Celery is to report it: an error, or else the result that is in the message's body."""

    error: ErrorText | None = None
    next_steps_sent: bool = False


class Verdict(_Part):
    """What is left to do for an attempt that is over. A message with one does not run the body."""

    #: The attempt killed its process, and the policy has not heard of it yet.
    crash: ErrorText | None = None
    ending: Ending | None = None
    report: Report | None = None
    #: How often the verdict has been put off by an outage.
    delays: int = 0
    #: How often handling the verdict has itself killed the process.
    crashes: int = 0


class Header(_Part):
    v: int = HEADER_FORMAT
    job: Annotated[str, Field(pattern=r"^[0-9A-Za-z]{1,32}$", default_factory=lambda: uuid4().hex)]
    #: Ties the header to its message, since some code copies a task's headers to the tasks that it sends.
    task: str = ""
    generation: Annotated[int, Field(ge=0, lt=2**31)] = 0
    #: The paced requeue that waits to hear of this job's first attempt.
    batch: str | None = None
    started: float | None = None
    crashes: int = 0
    held: float = 0.0
    held_since: float | None = None
    #: The job's place in the queues of guards, until it has run.
    ticket: float | None = None
    previous_wait: float = 0.0
    rule_counts: tuple[int, ...] = ()
    history: tuple[Attempt, ...] = ()
    #: `context.state`, in kombu's JSON.
    state: str = "{}"
    #: Where the job was first sent, once a retry has moved it.
    home: Route | None = None
    #: Set when a wait could not be parked, and passes in short hops on the broker instead.
    not_before: float | None = None
    verdict: Verdict | None = None

    @classmethod
    def read(cls, raw: object, task_id: str) -> "Header":
        """The header of a message. Whatever is missing or unreadable starts afresh."""
        header = cls._parse(raw) if isinstance(raw, str | bytes) else None
        task = tie(task_id)
        return header if header and header.task == task else cls.model_validate({"task": task})

    @classmethod
    def _parse(cls, raw: str | bytes) -> "Header | None":
        try:
            return cls.model_validate_json(raw)
        except ValidationError as error:
            unreadable = {problem["loc"][0] for problem in error.errors() if problem["loc"]}
        with suppress(ValueError, AttributeError):
            return cls.model_validate({k: v for k, v in json.loads(raw).items() if k not in unreadable})
        return None

    def dump(self) -> str:
        return f'{{"v":{HEADER_FORMAT},{self.model_dump_json(exclude_defaults=True, exclude={"v"})[1:]}'

    def but(self, **changes: Any) -> "Header":
        return self.model_copy(update=changes)


def tie(task_id: str) -> str:
    return digest(task_id)[:16]


def first_header(task_id: str) -> str:
    """The header of a new job."""
    return f'{{"v":{HEADER_FORMAT},"job":"{uuid4().hex}","task":"{tie(task_id)}"}}'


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
