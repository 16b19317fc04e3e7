"""Putting a letter in the outbox, in step with its sender's transaction."""

import asyncio
import time
import weakref
from dataclasses import dataclass, field
from functools import partial

from kombu.exceptions import OperationalError

from celery_retrykit.caller.transactions import after_commit, is_managed_by_hand, open_transactions
from celery_retrykit.jobs.outbox import UNSENT, Letter, publish_promptly, send_parked
from celery_retrykit.log import error_line, warn_rarely
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import Database, Runtime
from celery_retrykit.stores.parking import Parked

_BATCH = 500


def post(runtime: Runtime, letter: Letter, follows: str | None = None) -> None:
    """The job runs if the sender's transactions commit, or the one that it `follows`. Raises if nothing keeps it."""
    database = need_database(runtime)
    if is_managed_by_hand(database.alias):  # no hook follows its commit, so the job is left to a dispatcher
        database.parking.park(*letter.to_park(runtime))
    elif (follows == database.alias and follows in open_transactions()) or can_join(runtime):
        parked, wait = letter.to_park(runtime)
        database.parking.park(parked, wait)
        send_once_committed(runtime, letter, parked)
    else:
        after_commit(partial(post_now, runtime, letter))


def post_now(runtime: Runtime, letter: Letter) -> None:
    """Whatever becomes of any transaction."""
    if letter.why == UNSENT and publish_promptly(runtime, [letter]):
        return
    try:
        need_database(runtime.detached).parking.park(*letter.to_park(runtime))
    except Exception as error:
        problem = f"The job was not sent: neither the broker nor the outbox took it ({error_line(error)})."
        raise OperationalError(problem) from error


def need_database(runtime: Runtime) -> Database:
    if runtime.database is None:
        raise PolicyError("this needs 'django_retrykit' in INSTALLED_APPS.", "OUTBOX", "RETRYKIT")
    return runtime.database


def can_join(runtime: Runtime) -> bool:
    """Whether the sender is in a transaction on the database that has the outbox, and in no other."""
    aliases = open_transactions()
    if runtime.database and aliases == [runtime.database.alias]:
        return True
    if aliases and runtime.database:
        problem = "A job is sent after its transaction, and would be lost if this process died in between"
        warn_rarely(problem, PolicyError(f"it is on {aliases}; the outbox is in {runtime.database.alias!r}"))
    return False


def off_the_event_loop(runtime: Runtime) -> Runtime:
    """Django lets no async view query the database from its own thread."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return runtime
    return runtime.detached


def send_once_committed(runtime: Runtime, letter: Letter, parked: Parked) -> None:
    if letter.why == UNSENT:
        from django.db import connections

        connection = connections[need_database(runtime).alias]
        batch = vars(connection).setdefault("retrykit_batches", {}).setdefault(runtime.publisher, _Batch())
        batch.awaited.append(weakref.ref(callback := _Committed(batch, runtime, letter, parked)))
        connection.on_commit(callback)


@dataclass
class _Batch:
    """The sends of a connection's transaction. Django lets go of a callback that it will not call."""

    awaited: list["weakref.ref[_Committed]"] = field(default_factory=list)
    committed: list[tuple[Letter, Parked]] = field(default_factory=list)
    added_at: float = 0.0

    def add(self, letter: Letter, parked: Parked) -> None:
        if time.monotonic() - self.added_at > 1:  # another hook has raised, and a dispatcher has these
            self.committed.clear()
        self.committed.append((letter, parked))
        self.added_at = time.monotonic()

    def expects_more(self) -> bool:
        while self.awaited and self.awaited[-1]() is None:
            self.awaited.pop()
        return bool(self.awaited and (last := self.awaited[-1]()) and not last.was_called)


@dataclass
class _Committed:
    batch: _Batch
    runtime: Runtime
    letter: Letter
    parked: Parked
    was_called: bool = False

    def __call__(self) -> None:
        batch, self.was_called = self.batch, True
        batch.add(self.letter, self.parked)
        if len(batch.committed) >= _BATCH or not batch.expects_more():
            jobs, batch.committed = batch.committed, []
            send_parked(self.runtime, need_database(self.runtime).outbox.hand_over, jobs)
