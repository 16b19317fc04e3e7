"""One loop of a job. It saves its place about once a second, and when it is left."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from celery_retrykit.execution.resuming import values
from celery_retrykit.execution.resuming.interruptions import WorkerStops
from celery_retrykit.execution.resuming.journal import Journal
from celery_retrykit.execution.resuming.sources import Source
from celery_retrykit.policy.resuming import StepError
from celery_retrykit.stores.progress import Entry, Kind

_SAVES_EVERY = 1.0


class Loop:
    def __init__(self, journal: Journal, name: str, source: Source, state: Callable[[], str | None]) -> None:
        self.journal, self.source, self._state = journal, source, state
        new = Entry(kind=Kind.LOOP, name=name, source=source.kind)
        #: As it was last staged.
        self.entry = journal.stored.get(new.slot, new)
        if self.entry.source != source.kind and not self.entry.is_finished:
            raise StepError(
                f"The loop {name!r} was begun over {self.entry.source}, and is now given {source.kind}. "
                "Give it another name, or start the job afresh."
            )
        self.place, self.done, self.total = values.load(self.entry.value), self.entry.done, self.entry.total
        self.is_open = False
        self._began = time.monotonic(), self.done

    def __iter__(self) -> Iterator[Any]:
        if self.entry.is_finished:
            return
        journal, mode, clock = self.journal, self.journal.job.mode, time.monotonic
        is_stopping, every = mode.is_stopping, mode.progress.saves_every if mode.progress else _SAVES_EVERY
        self.is_open = True
        try:
            left = self.source.count_after(self.place, self.total)
            self.total, save_at = None if left is None else self.done + left, clock() + every
            for item, place in self.source.after(self.place):
                if is_stopping():
                    journal.stop(WorkerStops())
                yield item
                self.place = place
                self.done += 1
                if clock() >= save_at:
                    self.stage()
                    journal.open()
                    save_at = clock() + every
            self.stage(is_finished=True)
            journal.open()
        except StepError as error:
            journal.stop(StepError(f"The loop {self.entry.name!r} cannot go on. {error}"))
        finally:
            self.leave()

    def stage(self, is_finished: bool = False) -> None:
        if self.done == self.entry.done and not is_finished:
            return
        began_at, done_before = self._began
        self.entry = self.entry.but(
            value=values.dump(self.place, "Its place", 2 * values.PLACE_LIMIT),
            state=self._state(),
            done=self.done,
            total=self.done if is_finished else self.total and max(self.total, self.done),
            pace=(self.done - done_before) / max(time.monotonic() - began_at, 1e-6),
            is_finished=is_finished,
        )
        self.journal.stage(self.entry)

    def leave(self) -> None:
        """The item that was in hand is not done, so a later run begins with it."""
        if self.is_open:
            self.is_open = False
            if self.journal.may_write:
                self.stage()
                self.journal.flush_if_it_can()
