"""One step of a job: its function is called unless an earlier run has stored its result."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded

from celery_retrykit.capture import digest
from celery_retrykit.execution.resuming import values
from celery_retrykit.execution.resuming.journal import Journal
from celery_retrykit.policy.resuming import StepError, StepInterrupted
from celery_retrykit.sending.transactions import transactions
from celery_retrykit.settings import django_settings
from celery_retrykit.stores.progress import Entry, Kind

#: The key of the step that is running.
current_key: ContextVar[str | None] = ContextVar("retrykit_step_key", default=None)


class _Refused(Exception):
    """Rolls back an atomic step whose record the store has refused."""


class Step:
    def __init__(
        self, journal: Journal, name: str, once: bool, changed_state: Callable[[], str | None]
    ) -> None:
        self.journal, self.name, self.once, self._changed_state = journal, name, once, changed_state
        self.entry = Entry(kind=Kind.BEGUN, name=name)
        #: Its function has raised an error, so the job may try it again in the same run.
        self.has_failed = False
        self._may_have_committed = False

    def begin(self) -> Entry | None:
        """Returns the step's entry if it is done already."""
        journal = self.journal
        found = journal.stored.get(self.entry.slot)
        if self.once and (found is None or found.kind == Kind.FAILED):
            try:
                found = journal.write(self.entry)
            except BaseException:
                journal.take_back(self.entry)
                raise
            if found.run == journal.run:
                return None
        if found and found.kind == Kind.BEGUN:
            journal.stop(StepInterrupted.of(self.name))
        return found if found and found.kind == Kind.DONE else None

    @contextmanager
    def running(self) -> Iterator[None]:
        token = current_key.set(digest(self.journal.key, self.name))
        try:
            yield
        except (
            SoftTimeLimitExceeded
        ):  # it was cut off as a kill would have done, so nobody knows how far it came
            raise
        except Exception:
            self.has_failed = True
            if self.once and not self._has_committed():
                self.journal.write(self.entry.but(kind=Kind.FAILED))
            raise
        finally:
            current_key.reset(token)

    def finish(self, result: object) -> Entry:
        done = self._done(result)
        # An older copy of the job may have begun it too. That copy stops at its next write.
        while (stored := self.journal.write(done)).kind != Kind.DONE:
            pass
        return stored

    def run(self, function: Callable[[], Any]) -> Entry:
        is_in_one = self.journal.is_in_own_transaction()
        with (
            self.running(),
            transactions().noting_writes() if is_in_one else nullcontext(list[str]()) as writes,
        ):
            result = function()
        if writes:
            problem = f"The step {self.name!r} has written to the database inside a transaction of the job's."
            advice = (
                "A rollback would undo that, and leave the step done. Give it atomic=True, or move it out."
            )
            self.journal.stop(StepError(f"{problem} {advice}"))
        return self.finish(result)

    def run_atomically(self, function: Callable[[], Any]) -> Entry:
        journal = self.journal
        with self.running(), suppress(_Refused):
            with transactions().savepoints():
                if (
                    written := journal.write_in_transaction(self._done(function()).but(is_atomic=True))
                ) is None:
                    raise _Refused
                self._may_have_committed = True
            journal.note_written(written, is_final=not transactions().will_commit())
            return written
        if (found := journal.read_again(self.entry.slot)) is None or found.kind != Kind.DONE:
            journal.stop(StepError(f"Another copy of the job is in the step {self.name!r}."))
        return found

    def refuse_unless_it_can_be_atomic(self) -> None:
        job = self.journal.job
        database = job.runtime.database
        if django_settings() is None or not (database or job.mode.progress):
            problem = "it needs 'django_retrykit' in INSTALLED_APPS"
        elif database and database.alias != "default":
            problem = (
                f"its record would be in the database {database.alias!r}, and its writes in the default one"
            )
        else:
            return
        self.journal.stop(StepError(f"The step {self.name!r} cannot be atomic: {problem}."))

    def _has_committed(self) -> bool:
        """An error can come after an atomic step's commit, as from one of its `on_commit` callbacks."""
        found = self.journal.read_again(self.entry.slot) if self._may_have_committed else None
        return found is not None and found.kind == Kind.DONE

    def _done(self, result: object) -> Entry:
        try:
            if inspect.iscoroutine(result):
                result.close()
                raise StepError(f"The step {self.name!r} is async. Write `await context.astep(...)`.")
            value = values.dump(result, f"The result of the step {self.name!r}", values.RESULT_LIMIT)
        except StepError as error:
            self.journal.stop(error)
        return self.entry.but(kind=Kind.DONE, value=value, state=self._changed_state())
