"""An item of a `map`, a `starmap` or `chunks` is a job of its own. This notes its end for the job that awaits it."""

import json
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from celery.exceptions import Ignore, Reject

from celery_retrykit.capture import digest, message_of, type_of
from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import Duplicate, GaveUp, LeftToCelery, Outcome, Succeeded
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.envelope import NewerFormat
from celery_retrykit.outages import is_outage
from celery_retrykit.runtime import Runtime

T = TypeVar("T")

#: Celery's tasks that call another for each item, and ours that stand in when that one is protected.
MAP_TASKS = {"celery.map": "retrykit.map", "celery.starmap": "retrykit.starmap"}
#: In an item's message: its chunk and its index.
ITEM_HEADER = "retrykit_item"
END_FORMAT = 1
#: The entry of a map that no step follows, and that therefore gets no row: its size and its task id.
AWAITED = "awaited"
#: A finished job's progress is kept for this many seconds, in case its message is delivered again.
KEPT_WHEN_FINISHED = 3600
_PATIENCE = 60.0


class Item(NamedTuple):
    chunk: str
    number: int

    @property
    def job_id(self) -> str:
        return digest(self.chunk, str(self.number))

    @property
    def task_id(self) -> str:
        return str(UUID(self.job_id))

    @property
    def header(self) -> str:
        return f"{self.chunk}:{self.number}"

    def entry(self, event: str) -> str:
        """Its name in the store for "begun", "sent" or "end"."""
        return f"{self.number}.{event}"


class End(NamedTuple):
    #: In its stored form. None if it has no encoding.
    result: str | None = None
    #: The type and the message of the error with which the item gave up.
    error: tuple[str, str] | None = None

    def dump(self, runtime: Runtime) -> str:
        return runtime.scope.keyring.seal(json.dumps({"v": END_FORMAT, **self._asdict()}))

    @classmethod
    def load(cls, runtime: Runtime, text: str) -> "End":
        fields = json.loads(runtime.scope.keyring.open(text))
        if fields["v"] > END_FORMAT:
            raise NewerFormat(f"An item's result has format {fields['v']}. Upgrade retrykit to open it.")
        return cls(fields["result"], fields["error"] and tuple(fields["error"]))


def has_ended(outcome: Outcome) -> bool:
    if outcome.next:
        return False
    if isinstance(outcome, LeftToCelery):
        signal = outcome.signal
        return (
            bool(outcome.error)
            or (isinstance(signal, Ignore) and not isinstance(signal, Duplicate))
            or (isinstance(signal, Reject) and not signal.requeue)
        )
    return isinstance(outcome, Succeeded | GaveUp)


def note_end(job: Job, outcome: Outcome) -> None:
    runtime, (chunk, _, number) = job.runtime, str(job.envelope.headers[ITEM_HEADER]).partition(":")
    item, store = Item(chunk, int(number) if number.isdecimal() else -1), runtime.items
    # Some code copies a task's headers to the tasks that it sends.
    if not (store and job.header.job == item.job_id and has_ended(outcome)):
        return
    error = outcome.signal if isinstance(outcome, LeftToCelery) else outcome.error
    if isinstance(outcome, Succeeded):
        end = End(result=runtime.codec.dump_result(outcome.result))
    elif error is None or isinstance(error, Ignore):
        end = End()
    else:
        end = End(error=(type_of(error), message_of(error, 400)))
    try:
        through_outages(lambda: store.put(chunk, item.entry("end"), end.dump(runtime)))
        if job.header.generation and not end.error:
            _complete_the_map(runtime, chunk)
    except Exception as problem:  # to raise would run the body again
        warn_rarely("Cannot note the end of an item, so its map will wait for it and then get a row", problem)


def _complete_the_map(runtime: Runtime, chunk: str) -> None:
    """A map that has failed with no row gets its result from the last of its requeued items."""
    store = runtime.need_items()
    if awaited := (stored := store.read(chunk)).get(AWAITED):
        size, task_id = awaited.split(" ", 1)
        texts = [stored.get(Item(chunk, number).entry("end")) for number in range(int(size))]
        ends = [End.load(runtime, text) for text in texts if text]
        if len(ends) == len(texts) and not any(end.error for end in ends):
            runtime.app.backend.mark_as_done(task_id, results_of(runtime, ends))
            store.expire(chunk, KEPT_WHEN_FINISHED)


def results_of(runtime: Runtime, ends: list[End]) -> list[Any]:
    return [runtime.codec.load_result(end.result) if end.result else None for end in ends]


def through_outages(write: Callable[[], T]) -> T:
    """Wait here for a server that is down, since the job that runs the items cannot hand this write on."""
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            return write()
        except Exception as error:
            if not is_outage(error) or time.monotonic() > deadline:
                raise
            warn_rarely("Cannot store how far the items of a map have come; trying again", error)
        time.sleep(0.5)
