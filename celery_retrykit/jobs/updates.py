"""What a process has to say of a tracked job, until it is written."""

import json
import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from celery_retrykit.jobs.describing import describe
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.outlines import Outline
from celery_retrykit.stores.sealing import Keyring
from celery_retrykit.stores.tracked import State, Write, record_key, version_of
from celery_retrykit.stores.waits import HeldBy, Wait, WaitKind
from celery_retrykit.text import one_line

_NAME_LIMIT = 255
#: An event that takes back the "started" of the same time, since the job was held before its body began.
NOT_STARTED = "not_started"
_NEAR_THE_START = 3


class Event(NamedTuple):
    """A line of a job's story. It names no argument and quotes no error, so it needs no masking."""

    #: By the clock of the process that saw it.
    at: float
    #: "sent", "copy", "started", "put_back", "sent_again", "turned_up", a WaitKind, or a State that has ended.
    what: str
    #: For "started", the worker's host name. For "retry", the error's class. For "copy", the queue.
    detail: str = ""
    attempt: int = 0


def story_from(text: str) -> list[Event]:
    """In order. A long story has lost its start, and a write that was repeated has added its lines twice."""
    lines = {line for line in text.splitlines() if line.startswith("[") and line.endswith("]")}
    events = sorted(Event(*json.loads(line)) for line in lines)
    taken_back = {each.at for each in events if each.what == NOT_STARTED}
    events = [
        each for each in events if not (each.what in ("started", NOT_STARTED) and each.at in taken_back)
    ]
    # A sender notes the time after its publish, and a worker can be quicker.
    if sent := next((each for each in events[:_NEAR_THE_START] if each.what == "sent"), None):
        return [sent._replace(at=events[0].at), *(each for each in events if each is not sent)]
    return events


@dataclass(slots=True)
class Update:
    task_id: str
    task_name: str
    sequence: int
    state: State
    queue: str
    #: The job's message. An update that ends the job has none.
    envelope: Envelope | None = None
    wait: Wait | None = None
    #: For a parked job, its key in the parking store.
    parking_key: str = ""
    due: float | None = None
    worker: str = ""
    story: list[Event] = field(default_factory=list)
    #: The message of which the job's summary is to be made, if this process should make it.
    to_describe: Envelope | None = None
    #: This process has made that message, or decoded it already.
    is_trusted: bool = False
    arrived: int | None = None
    #: How often its write has failed.
    failures: int = 0
    #: By `time.monotonic`, which a worker's children share with it.
    at: float = field(default_factory=time.monotonic)

    @property
    def version(self) -> int:
        return version_of(self.sequence, self.state)

    @property
    def size(self) -> int:
        return sum(len(each.body) for each in (self.envelope or self.to_describe,) if each)

    def merged_with(self, other: "Update") -> "Update":
        """As the store would merge them. `other` came later."""
        old, new = (self, other) if other.version >= self.version else (other, self)
        new.story = self.story + other.story
        new.arrived = new.arrived or old.arrived
        if new.to_describe is None:
            new.to_describe, new.is_trusted = old.to_describe, old.is_trusted
        return new

    def as_write(self, runtime: Runtime) -> Write:
        envelope, described, keyring = self.envelope, self.to_describe, runtime.scope.keyring
        parent_id = described and described.headers.get("parent_id")
        may_open = self.is_trusted or (described and described.is_safe_to_open)
        about = describe(runtime, described, trusted=True) if described and may_open else None
        outline = Outline.load(about.outline) if about and about.outline else None
        return Write(
            key=record_key(self.task_id, runtime.scope.environment),
            task_id=one_line(self.task_id, _NAME_LIMIT),
            task_name=one_line(self.task_name, _NAME_LIMIT),
            version=self.version,
            state=self.state,
            age=time.monotonic() - self.at,
            queue=one_line(self.queue, _NAME_LIMIT),
            priority=_priority(runtime, envelope) if envelope else None,
            due=self.due if self.due != math.inf else None,
            wait=dump_wait(self.wait, self.parking_key, keyring) if self.wait else "",
            message=runtime.codec.dump(envelope) if envelope else b"",
            worker=self.worker,
            story="".join(f"{json.dumps(event)}\n" for event in self.story),
            about=about.dump(keyring) if about else None,
            parent_id=one_line(str(parent_id), _NAME_LIMIT) if parent_id else None,
            arrived=self.arrived,
            workflow=outline.workflow if outline else None,
            workflow_group=outline.group if outline else None,
        )


def _priority(runtime: Runtime, envelope: Envelope) -> int | None:
    priority = envelope.properties.get("priority") or 0
    is_known = isinstance(priority, int) and 0 <= priority <= 255
    return priority if is_known and runtime.broker.reaches_one_queue(envelope.route) else None


def dump_wait(wait: Wait, parking_key: str, keyring: Keyring) -> str:
    fields: dict[str, Any] = {"key": parking_key, "kind": wait.kind, "due": repr(wait.due)}
    if held_by := wait.held_by:
        fields["held_by"] = [keyring.seal(held_by.title), held_by.id, held_by.place]
    return json.dumps(fields)


def load_wait(text: str, keyring: Keyring) -> tuple[str, Wait]:
    """The job's key in the parking store, and its wait."""
    fields = json.loads(text)
    held = fields.get("held_by")
    held_by = HeldBy(keyring.open(held[0]), *held[1:]) if held else None
    return fields["key"], Wait(float(fields["due"]), WaitKind(fields["kind"]), held_by)
