"""A process's updates to tracked jobs. They wait here and are written in batches, so no job waits for the database."""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from celery_retrykit.jobs import untracked
from celery_retrykit.jobs.updates import Update
from celery_retrykit.log import warn_rarely
from celery_retrykit.outages import is_outage
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.tracked import SHORTEST_HISTORY, TrackedJobs

WRITE_EVERY = 0.2
#: While the database is down, a process keeps this much. Then it drops the oldest, whose jobs go on untracked.
MOST_UPDATES, MOST_BYTES = 100_000, 64 * 2**20
_BATCH, _BATCH_BYTES = 500, 2**20
_TRIES_IF_LARGE = 3
#: A sender's thread ends after so many seconds with nothing to write, and an exit waits as long for it.
_IDLE_FOR = 2.0
_AFTER_ERROR = 1.0
#: A sender logs a failure only once it has lasted this long, since SQLite is often busy for a moment.
_WORTH_A_WARNING = 10.0

_buffers: weakref.WeakSet["UpdateBuffer"] = weakref.WeakSet()


class UpdateBuffer:
    """A worker's main process writes it in a duty. Any other process has a thread for as long as it needs one."""

    def __init__(self, runtime: Runtime, store: TrackedJobs) -> None:
        self.runtime, self.store = runtime, store
        self.start_afresh()
        _buffers.add(self)

    def start_afresh(self) -> None:
        self.is_written_by_a_duty = False
        #: When the writes began to fail, if the last one did.
        self.failing_since: float | None = None
        self._told_at = 0.0
        self._updates: dict[str, Update] = {}
        self._bytes = 0
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_closing = threading.Event()

    def add(self, updates: Iterable[Update]) -> None:
        with self._lock:
            for update in updates:
                self._put(update)
            while len(self._updates) > MOST_UPDATES or (self._bytes > MOST_BYTES and len(self._updates) > 1):
                self._pop(next(iter(self._updates)))
            if self.is_written_by_a_duty or self._thread or not self._updates:
                return
            if not self.store.is_in_a_test_case():
                self._start_thread()
                return
        self._try_to_write(self.store)  # what another thread wrote would not be rolled back with the test

    def take_all(self) -> list[Update]:
        """For a prefork child, whose main process writes them."""
        with self._lock:
            return [self._pop(task_id) for task_id in list(self._updates)]

    def write(self, store: TrackedJobs) -> None:
        """Write all that was added before this call. What fails stays for the next."""
        with self._writing:
            left = len(self._updates)
            while left > 0 and (batch := self._take_a_batch()):
                try:
                    if writes := [
                        update.as_write(self.runtime) for update in batch if not _is_too_late(update)
                    ]:
                        store.write(writes)
                except Exception as error:
                    if is_outage(error) or not self._write_singly(store, batch):
                        self._put_back([update for update in batch if not _is_too_large(update, error)])
                        self._note_failure()
                        raise
                self._note_success()
                left -= len(batch)

    def _note_failure(self) -> None:
        self.failing_since = self.failing_since or time.time()
        if time.time() - max(self.failing_since, self._told_at) > untracked.NOTE_EVERY:
            self._told_at = time.time()
            untracked.note_failing(self.runtime, self.failing_since)

    def _note_success(self) -> None:
        since, self.failing_since = self.failing_since, None
        if since and self._told_at >= since:
            untracked.note_over(self.runtime, since)

    def close(self) -> None:
        """At the exit of a sender."""
        self._is_closing.set()
        if thread := self._thread:
            thread.join(_IDLE_FOR)

    def _write_singly(self, store: TrackedJobs, batch: list[Update]) -> bool:
        """Leave out what the store refuses, such as a message that is too large. False if it is down."""
        for update in batch:
            try:
                store.write([update.as_write(self.runtime)])
            except Exception as error:
                if is_outage(error):
                    return False
                warn_rarely("Cannot store where a job is, so it goes on untracked", error)
        return True

    def _put(self, update: Update) -> None:
        if update.task_id in self._updates:
            update = self._pop(update.task_id).merged_with(update)
        self._updates[update.task_id] = update
        self._bytes += update.size

    def _pop(self, task_id: str) -> Update:
        update = self._updates.pop(task_id)
        self._bytes -= update.size
        return update

    def _take_a_batch(self) -> list[Update]:
        batch, room = list[Update](), _BATCH_BYTES
        with self._lock:
            for task_id in list(islice(self._updates, _BATCH)):
                if batch and room < self._updates[task_id].size:
                    break
                batch.append(self._pop(task_id))
                room -= batch[-1].size
        return batch

    def _put_back(self, batch: list[Update]) -> None:
        with self._lock:
            later, self._updates, self._bytes = list(self._updates.values()), {}, 0
            for update in batch + later:
                self._put(update)

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._loop, name="retrykit: tracking", daemon=True)
        with suppress(RuntimeError):  # the interpreter is shutting down, or has no more threads
            thread.start()
            self._thread = thread

    def _loop(self) -> None:
        database, last_work = self.runtime.database, time.monotonic()
        assert database
        close, pause = database.closer(), WRITE_EVERY
        while True:
            is_closing = self._is_closing.wait(pause)
            if self._updates:
                last_work, pause = (
                    time.monotonic(),
                    WRITE_EVERY if self._try_to_write(self.store) else _AFTER_ERROR,
                )
            if database.is_pooled or self.failing_since:
                close()
            with self._lock:
                if is_closing or (not self._updates and time.monotonic() - last_work > _IDLE_FOR):
                    self._thread = None
                    break
        close()

    def _try_to_write(self, store: TrackedJobs) -> bool:
        try:
            self.write(store)
        except Exception as error:  # tracking never makes a send fail
            if time.time() - (self.failing_since or 0) > _WORTH_A_WARNING:
                report_failure("Cannot store where jobs are, so they go on untracked", error)
            return False
        return True


def _is_too_large(update: Update, error: Exception) -> bool:
    """A database drops the connection for a message that is past its limit, which looks like an outage."""
    update.failures += 1
    if is_given_up := update.size > _BATCH_BYTES and update.failures >= _TRIES_IF_LARGE:
        warn_rarely("Cannot store a large message, so its job goes on untracked", error)
    return is_given_up


def _is_too_late(update: Update) -> bool:
    """A sender's update could come after its job's record has been pruned, and the job would then look lost."""
    is_from_a_sender = update.arrived is None and not update.state.has_ended
    return is_from_a_sender and time.monotonic() - update.at > SHORTEST_HISTORY / 2


@atexit.register
def _close_all() -> None:
    for buffer in list(_buffers):
        buffer.close()


def _forget_the_parents_updates() -> None:
    for buffer in list(_buffers):
        buffer.start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_updates)
