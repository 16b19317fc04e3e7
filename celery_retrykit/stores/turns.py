"""The order of jobs. The jobs of one key stand in a *line*, in which each has a *turn*.

A turn has no message. Every job goes to a worker as usual, and one that is not first in its line is parked there.
Whoever ends a turn then wakes the job that is first.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from celery_retrykit.stores.parking import Parked

TURN_FORMAT = 1
#: The holder of every parked job that waits for its turn.
HOLDER = "order"
#: The place of a turn that is to come right after the one that has begun.
NEXT = 1.0


class NewTurn(NamedTuple):
    id: str
    line: str
    job: str
    task_id: str
    #: The start of the job's key in a parking store.
    parked_as: str
    #: The time as of which it stands in its line. With None, it goes to the end.
    place: float | None = None


class StoredTurn(NamedTuple):
    id: str
    #: None once the job has run to its end. The turn is kept for a while, so that no copy of the job runs again.
    line: str | None
    job: str
    task_id: str
    parked_as: str
    has_begun: bool
    #: The fingerprint of the job's row, if the job has given up.
    cause: str | None
    #: When the turn was taken, or when its job last began or gave up.
    changed: float


class Line(NamedTuple):
    name: str
    turns: int
    #: The earliest `changed` of its turns.
    since: float


class Turns(Protocol):
    def add(self, turn: NewTurn) -> None:
        """A turn that exists is left as it is."""

    def add_with_message(self, turn: NewTurn, job: Parked, wait: float) -> None:
        """Add the turn and park the job's first message, in one transaction."""

    def give_places(self, lines: Sequence[str]) -> None:
        """After a commit: put the turns that transactions have added to these lines at their ends."""

    def forget_finished(self, turn_id: str) -> None: ...

    def get(self, turn_id: str) -> StoredTurn | None: ...

    def first(self, line: str) -> StoredTurn | None: ...

    def begin(self, turn: NewTurn) -> bool:
        """If it is first in its line, it stays so from now on. Otherwise False."""

    def rename(self, turn: NewTurn) -> None:
        """A requeue has given the job another task id."""

    def note_cause(self, turn_id: str, cause: str) -> None: ...

    def finish(self, turn: NewTurn) -> bool:
        """End the turn, and then do as `wake_first`."""

    def remove(self, turn_id: str) -> None: ...

    def wake_first(self, line: str) -> bool:
        """Make the line's first job due. False if that is not parked to wait for its turn."""

    def count_ahead(self, turn_id: str) -> int: ...

    def count_after(self, turn_id: str) -> int:
        """The turns behind this one, if its job has given up."""

    def count_behind(self, causes: Sequence[str]) -> dict[str, int]:
        """By fingerprint, the jobs that wait in the lines of those that have given up."""

    def lines(self, after: str, limit: int) -> list[Line]:
        """The next lines of this environment, in the order of their names."""
