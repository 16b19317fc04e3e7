"""One run's view of its job's stored entries. It reads them once, and writes each before the job goes on."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from itertools import count
from typing import NoReturn, TypeVar

from celery.exceptions import Ignore, SoftTimeLimitExceeded

from celery_retrykit.execution.job import Job
from celery_retrykit.execution.outcomes import Duplicate
from celery_retrykit.execution.resuming.interruptions import Interruption, Killed, StoreIsDown
from celery_retrykit.jobs import progress
from celery_retrykit.log import error_line
from celery_retrykit.messages.header import Header, load_state
from celery_retrykit.messages.sequence import sequence_after
from celery_retrykit.outages import is_outage
from celery_retrykit.outages.reporting import report_outage
from celery_retrykit.policy.resuming import StepError
from celery_retrykit.policy.retry_policy import RetryContext
from celery_retrykit.runtime import HOW_TO_STORE
from celery_retrykit.sending.transactions import transactions
from celery_retrykit.stores.progress import Entry, JobProgress, Kind, Unsaved

T = TypeVar("T")

#: The bytes of results that the job's next message can carry while the store is down. With more, the run waits.
_MOST_CARRIED = 16 * 1024


class Journal:
    def __init__(self, job: Job, context: RetryContext, is_in_body: Callable[[], bool]) -> None:
        self.job, self.context, self.key, self._is_in_body = job, context, job.header.identity, is_in_body
        #: By slot: what the store has, and what is still to be written to it.
        self.stored: dict[str, Entry] = {}
        self.unsaved: dict[str, Entry] = {}
        #: The state that a later run would begin with, if this one were killed.
        self.saved_state = job.header.state
        #: Why the run must end, whatever the body does next.
        self.ending: Exception | None = None
        self.run = self._last_saved = 0
        self._numbers = count(1)
        self._has_progressed = False
        self._lock = threading.RLock()

    @cached_property
    def store(self) -> JobProgress:
        if (store := self.job.mode.progress or self.job.runtime.progress) is None:
            self.stop(StepError(f"There is nowhere to keep the job's progress. {HOW_TO_STORE}"))
        return store

    @property
    def may_write(self) -> bool:
        """Not once the run has turned out to be a stale copy, or has been killed."""
        return not isinstance(self.ending, Ignore | Killed)

    def is_in_own_transaction(self) -> bool:
        """Whether the job's code has a transaction open."""
        local = self.job.mode.progress
        return transactions().will_commit() and not (local and local.is_in_a_transaction)

    def stop(self, why: Exception) -> NoReturn:
        if not self._is_in_body():  # a handler or a hook is running, and the outcome is decided
            raise why
        self.ending = self.ending or why
        raise Interruption(why) from why

    def open(self) -> None:
        """Each use by the job's code begins with this."""
        if self.ending and self._is_in_body():  # the body has caught the interruption
            self.stop(self.ending)
        self.load()
        self.flush()

    def load(self) -> None:
        with self._lock:
            if not self.run:
                self._take_over(self._ask(self._read_at_the_start))

    def write(self, entry: Entry) -> Entry:
        """Returns what the slot has now. That is another entry if an older copy of the job was first with this step."""
        with self._lock:
            self.stage(entry)
            self.flush()
            return self.stored[entry.slot]

    def stage(self, entry: Entry) -> None:
        self.unsaved[entry.slot] = self._stamped(entry)

    def flush(self) -> None:
        with self._lock:
            if self.unsaved:
                self._refuse_to_wait_for_itself()
            for entry in list(self.unsaved.values()):
                self._ask(partial(self._put, entry))
                del self.unsaved[entry.slot]

    def flush_if_it_can(self) -> None:
        """What is not stored goes with the job's next message."""
        with suppress(Interruption, StoreIsDown, StepError, Ignore, Killed):
            self.flush()

    def write_in_transaction(self, entry: Entry) -> Entry | None:
        """On the job's own connection. None if it was refused. Otherwise call `note_written` after the commit."""
        database, entry = self.job.runtime.origin.database, self._stamped(entry)
        store = self.job.mode.progress or (database and database.progress)
        assert store
        replaces = progress.run_of(self.stored.get(entry.slot))
        return entry if self._ask(lambda: store.put(self.key, entry, replaces), tries=1) else None

    def read_again(self, slot: str) -> Entry | None:
        """After a write was refused."""
        self._ask(lambda: self._refresh(slot))
        return self.stored.get(slot)

    def note_written(self, entry: Entry, is_final: bool = True) -> None:
        """It is not final while a transaction around it can still be rolled back."""
        self.stored[entry.slot] = entry
        if local := self.job.mode.progress:
            self._ask(partial(local.after_write, entry))
        if not is_final:  # if it commits, the next run finds an entry that is newer than this
            self._last_saved = max(self._last_saved, self.run - 1)
            return
        self._last_saved = self.run
        self.saved_state = self.saved_state if entry.state is None else entry.state
        if entry.is_progress and not self._has_progressed:
            self._has_progressed = True
            self.context.renew()
            if self.job.mode.on_progress:
                self.job.mode.on_progress()

    def into(self, header: Header) -> Header:
        """The header, with what the job's next run needs to know of this one."""
        if not self.run:
            return header
        unsaved = tuple(
            Unsaved(entry.but(state=None), progress.run_of(self.stored.get(slot)))
            for slot, entry in self.unsaved.items()
        )
        return header.but(saved=self._last_saved, unsaved=unsaved)

    def take_back(self, begun: Entry) -> None:
        """The step has not begun after all. A write that hung may yet say that it has, so that must be replaced."""
        if maybe_stored := self.unsaved.get(begun.slot):
            self.stored[begun.slot] = maybe_stored
            self.stage(begun.but(kind=Kind.FAILED))

    def _read_at_the_start(self) -> list[Entry]:
        header, entries = self.job.header, self.store.read(self.key)
        latest = max(entries, key=lambda entry: entry.run, default=None)
        if latest and header.may_be_a_copy_of(latest.job, latest.at):
            if latest.kind == Kind.END or latest.generation > header.generation:
                self._stop_as_stale(latest)
        elif latest and latest.kind == Kind.END:  # an earlier job had the same task id and arguments
            assert self.job.runtime.progress
            self.job.runtime.progress.remove(self.key)
            return []
        return entries

    def _take_over(self, entries: list[Entry]) -> None:
        header, context = self.job.header, self.context
        self._last_saved = max([header.saved, *(entry.run for entry in entries)])
        # The later of two runs gets the higher number. If a clock is behind, chance keeps them from getting the same.
        self.run = sequence_after(self._last_saved + secrets.randbelow(1000))
        self._numbers = count(max((entry.number for entry in entries), default=0) + 1)
        self.stored = {entry.slot: entry for entry in entries}
        for entry in progress.still_unsaved(header, self.stored):
            self.stage(entry)
        if any(entry.is_progress and entry.run > header.saved for entry in entries):
            context.renew()
        if context.is_behind:
            self.saved_state = progress.latest_state(header, entries)
            context.known_state, context.is_behind = load_state(self.saved_state), False

    def _stamped(self, entry: Entry) -> Entry:
        header = self.job.header
        return entry.but(
            run=self.run,
            number=next(self._numbers),
            at=time.time(),
            job=header.job,
            generation=header.generation,
            task_id=self.job.envelope.task_id,
        )

    def _put(self, entry: Entry) -> None:
        while not self.store.put(self.key, entry, progress.run_of(before := self.stored.get(entry.slot))):
            self._refresh(entry.slot)
            found = self.stored.get(entry.slot)
            if found and found != before and found.run != self.run and found.kind in (Kind.BEGUN, Kind.DONE):
                return
        self.note_written(entry)

    def _refresh(self, slot: str) -> None:
        entries = self.store.read(self.key)
        if (latest := max(entries, key=lambda entry: entry.run, default=None)) and latest.run > self.run:
            self._stop_as_stale(latest)
        self.stored.pop(slot, None)
        self.stored |= {entry.slot: entry for entry in entries if entry.slot == slot}

    def _stop_as_stale(self, latest: Entry) -> NoReturn:
        self.unsaved.clear()
        if latest.kind == Kind.END and latest.generation < self.job.header.generation:
            self.stop(Ignore("the job had run to its end before it was requeued"))  # which resolves its row
        self.stop(Duplicate("the job has ended, or a newer copy of it has taken over"))

    def _ask(self, call: Callable[[], T], tries: int = 2) -> T:
        """Call the store. The second try gets a new connection. If that fails too, the job waits."""
        for tried in count(1):
            try:
                return call()
            except (SoftTimeLimitExceeded, Ignore, StepError):
                raise
            except Killed as kill:
                self.unsaved.clear()
                self.stop(kill)
            except Exception as error:
                if not is_outage(error):
                    self.stop(StepError(f"The job's progress cannot be read or stored: {error_line(error)}"))
                report_outage(error, "Cannot read or store a job's progress, so the job waits")
            if tried >= tries:
                if (
                    sum(len(entry.value) + len(entry.name) for entry in self.unsaved.values())
                    <= _MOST_CARRIED
                ):
                    self.stop(StoreIsDown())
                time.sleep(0.5)
        raise AssertionError

    def _refuse_to_wait_for_itself(self) -> None:
        database = None if self.job.mode.progress else self.job.runtime.database
        if database and database.has_one_writer and database.alias in transactions().open():
            self.unsaved.clear()
            problem = "On SQLite, a job's progress cannot be stored while the job has a transaction open."
            self.stop(StepError(f"{problem} Move it out of atomic(), or give the step atomic=True."))
