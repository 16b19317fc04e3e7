"""What a job has stored in order to resume: an entry for each of its steps and loops, and one for its state.

Each run of a job that uses them takes a *run number*, higher than any that is stored. A store refuses a write from a
run that is not the latest to have written, so a stale copy of the job cannot undo a newer one's progress.
"""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict

from celery_retrykit.capture import digest
from celery_retrykit.stores.sealing import Keyring
from celery_retrykit.text import SEALED

PROGRESS_FORMAT = 1
#: The run number of the entry that ends a job's progress. No run has a higher one.
LAST_RUN = 2**52
#: That entry stays for this many seconds, to stop any copy of the job that is still on its way.
END_KEPT_FOR = 86400
#: The leader looks at an entry this long after it was written, in case its job has ended unseen.
FIRST_LOOK = 3600.0
#: A saved state counts as progress in so many runs. A job that is stuck may well save another time or count in each.
_MOST_SAVING_RUNS = 100


class UnreadableProgress(ValueError):
    """This process cannot open what a job has stored."""


class Kind(StrEnum):
    #: A step that must run only once has begun.
    BEGUN = "begun"
    #: Such a step has raised an error, or a person has said that it did not happen. It may run again.
    FAILED = "failed"
    DONE = "done"
    LOOP = "loop"
    STATE = "state"
    #: The job is over. Its other entries are gone.
    END = "end"


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True)

    v: int = PROGRESS_FORMAT
    kind: Kind
    name: str = ""
    #: A step's result, or a loop's place, in kombu's JSON.
    value: str = "null"
    #: `context.state` as it was then, if the entry saves that too.
    state: str | None = None
    is_atomic: bool = False

    #: A loop's kind of items, how many are done, how many there are if that is known, and how many it does a second.
    source: str = ""
    #: For a state: in how many runs the job has saved one.
    done: int = 0
    total: int | None = None
    pace: float = 0.0
    is_finished: bool = False

    run: int = 0
    #: Its place among the job's writes.
    number: int = 0
    at: float = 0.0
    job: str = ""
    generation: int = 0
    task_id: str = ""

    @property
    def slot(self) -> str:
        """An entry replaces the one that has the same slot."""
        return digest("step" if self.is_step else self.kind.value, self.name)

    @property
    def is_step(self) -> bool:
        return self.kind in (Kind.BEGUN, Kind.FAILED, Kind.DONE)

    @property
    def is_progress(self) -> bool:
        return self.kind in (Kind.DONE, Kind.LOOP) or (
            self.kind == Kind.STATE and self.done <= _MOST_SAVING_RUNS
        )

    def but(self, **changes: object) -> "Entry":
        return self.model_copy(update=changes)

    def dump(self, keyring: Keyring) -> str:
        rest = self.model_dump_json(exclude_defaults=True, exclude={"v"})
        return keyring.seal(f'{{"v":{self.v},{rest[1:]}')

    @classmethod
    def load(cls, text: str, keyring: Keyring) -> "Entry":
        if (plain := keyring.open(text) if text.startswith(SEALED) else text).startswith(SEALED):
            raise UnreadableProgress(
                "The job's progress is encrypted with a key that is not in ENCRYPTION_KEYS."
            )
        if not plain.startswith(f'{{"v":{PROGRESS_FORMAT},'):
            raise UnreadableProgress(
                "A later release has stored the job's progress. Upgrade retrykit to open it."
            )
        return cls.model_validate_json(plain)


class Unsaved(NamedTuple):
    """An entry that travels in its job's message, since the store was down or a person has made it."""

    entry: Entry
    #: The run number of the entry that it replaces. It is dropped if another has been stored since.
    replaces: int | None


class JobProgress(Protocol):
    """What a run needs of a store. `key` is `Header.identity`."""

    def read(self, key: str) -> list[Entry]: ...

    def put(self, key: str, entry: Entry, replaces: int | None) -> bool:
        """False unless the entry's slot has the run number `replaces`, and no later run has written."""


class ProgressStore(JobProgress, Protocol):
    def end(self, key: str, end: Entry) -> None:
        """Replace the job's entries with this one."""

    def remove(self, key: str) -> None: ...

    def due(self, limit: int) -> list[str]:
        """The keys of this environment at which the leader should look."""

    def look_again(self, key: str, seconds: float) -> None: ...

    def unfinished(self) -> Iterator[str]:
        """The keys of this environment's jobs that have not ended."""

    def encrypt_anew(self, key: str) -> None:
        """Store its entries again with the first key, except those that change meanwhile."""
