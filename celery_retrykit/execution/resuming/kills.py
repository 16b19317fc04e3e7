"""For `run_task`: a store that kills its job at chosen steps and items."""

from collections.abc import Sequence

from celery_retrykit.execution.local_progress import LocalProgress
from celery_retrykit.execution.resuming.interruptions import Killed
from celery_retrykit.stores.progress import Entry, Kind

#: A step's name, or a loop's name and the index of one of its items.
Place = str | tuple[str, int]


class KillingProgress(LocalProgress):
    """It kills once for each place: just before that is stored as done, or just after."""

    saves_every = 0.0

    def __init__(self, other: LocalProgress, die_in: Sequence[Place], die_after: Sequence[Place]) -> None:
        super().__init__(other.read(), other.is_in_a_transaction)
        self.die_in, self.die_after = list(die_in), list(die_after)

    def put(self, key: str, entry: Entry, replaces: int | None) -> bool:
        _kill_at(self.die_in, entry)
        return super().put(key, entry, replaces)

    def after_write(self, entry: Entry) -> None:
        _kill_at(self.die_after, entry)


def _kill_at(places: list[Place], entry: Entry) -> None:
    is_an_item = entry.kind == Kind.LOOP and not entry.is_finished
    place = entry.name if entry.kind == Kind.DONE else (entry.name, entry.done - 1) if is_an_item else None
    if place is not None and place in places:
        places.remove(place)
        raise Killed(f"run_task has killed the job at {place!r}.")
