"""The outbox: a job's first message is parked, published by its sender, and removed. Failing that, it comes due."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from kombu.exceptions import OperationalError

from celery_retrykit.log import error_line, warn_rarely
from celery_retrykit.messages.publisher import eta_in
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import Database, Runtime
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.sending.transactions import transactions
from celery_retrykit.stores.outbox import TakeOut, TransactionCannotWrite
from celery_retrykit.stores.parking import Parked
from celery_retrykit.stores.turns import NewTurn
from celery_retrykit.stores.waits import Wait, WaitKind
from celery_retrykit.waiting.parking import to_parked

#: For this long a message is left to its sender. Then a dispatcher may send it.
GRACE = 2.0
NOT_JOINED = "A job is sent after its transaction, and would be lost if this process died in between"
#: The seconds for which a sender waits for a ping, and for a publish that follows an answered one.
_PING_WITHIN, _PUBLISH_WITHIN = 0.6, 0.8
_TURN = 0.05

Stored = tuple[OutgoingMessage, Parked]


def need_database(runtime: Runtime) -> Database:
    if runtime.database is None:
        raise PolicyError("this needs 'django_retrykit' in INSTALLED_APPS.", "OUTBOX", "RETRYKIT")
    return runtime.database


def apart_from_the_sender(runtime: Runtime) -> Runtime:
    """A runtime whose writes join no transaction of the sender's."""
    if runtime.database:
        alias = runtime.database.alias
        if alias in transactions().open() or transactions().is_manual(alias):
            return runtime.detached
    return off_the_event_loop(runtime)


def off_the_event_loop(runtime: Runtime) -> Runtime:
    """Django lets no async view query the database from its own thread."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return runtime
    return runtime.detached


def send_now(runtime: Runtime, message: OutgoingMessage) -> None:
    """The database is written only if the broker does not take the message, or the job takes a turn."""
    message = _unsent_if_soon(runtime, message)
    if message.turn:
        _send_with_its_turn(apart_from_the_sender(runtime), message, message.turn)
    elif not (message.kind == WaitKind.UNSENT and publish_promptly(runtime, [message])):
        with _as_a_failed_send("neither the broker nor the outbox took it"):
            need_database(runtime.detached).parking.park(*_to_park(runtime, message))


def _send_with_its_turn(runtime: Runtime, message: OutgoingMessage, turn: NewTurn) -> None:
    """A turn with no message would hold up its line for good, so the message goes through the outbox."""
    database, (parked, seconds) = need_database(runtime), _to_park(runtime, message)
    with _as_a_failed_send("it is ordered, and its turn cannot be stored"):
        database.turns.add_with_message(turn, parked, seconds)
    if message.kind == WaitKind.UNSENT:
        publish_stored(runtime, database.outbox.take_out, [(message, parked)])


@contextmanager
def _as_a_failed_send(why: str) -> Iterator[None]:
    """The caller expects kombu's error of a send."""
    try:
        yield
    except Exception as error:
        raise OperationalError(f"The job was not sent: {why} ({error_line(error)}).") from error


def join(runtime: Runtime, message: OutgoingMessage) -> bool:
    """Store the message in the sender's transaction, and publish it after the commit. False if it is not stored."""
    message = _unsent_if_soon(runtime, message)
    parked, seconds = _to_park(runtime, message)
    return store_in_transaction(
        runtime, (message, parked), seconds, "publish", partial(_after_commit, runtime)
    )


def _after_commit(runtime: Runtime, stored: Sequence[Stored]) -> None:
    database = need_database(runtime)
    try:
        if lines := [message.turn.line for message, _ in stored if message.turn]:
            database.turns.give_places(lines)
    except Exception as error:  # the jobs are safe, so their sender is not to fail
        report_failure(
            "Cannot note when ordered jobs were committed; they go by the order of their sends", error
        )
    publish_stored(runtime, database.outbox.take_out, stored)


def store_in_transaction(
    runtime: Runtime, stored: Stored, seconds: float, step: str, after_commit: Callable[[list[Stored]], None]
) -> bool:
    """`after_commit` gets the messages of the transaction that have the same `step`, some hundreds at a time."""
    database, (message, parked) = need_database(runtime), stored
    try:
        database.outbox.add(parked, seconds, message.turn)
    except TransactionCannotWrite as error:
        warn_rarely(NOT_JOINED, error)
        return False
    if message.kind == WaitKind.UNSENT and not transactions().is_manual(database.alias):
        transactions().after_commit_in_batches(database.alias, (runtime, step), after_commit, stored)
    return True


def publish_stored(runtime: Runtime, take_out: TakeOut, stored: Sequence[Stored]) -> None:
    messages, parked = zip(*stored, strict=True)
    try:
        take_out(parked, partial(publish_promptly, runtime, messages))
    except Exception as error:  # the jobs are safe, so their sender is not to fail
        report_failure("Cannot take a job from the outbox; a dispatcher will send it", error)


def _unsent_if_soon(runtime: Runtime, message: OutgoingMessage) -> OutgoingMessage:
    """A durable function's retry goes to the broker like any first message, unless its wait is long."""
    if message.kind == WaitKind.UNSENT or message.must_park(runtime):
        return message
    envelope = message.envelope.with_headers(eta=eta_in(message.wait))
    return replace(message, envelope=envelope, kind=WaitKind.UNSENT)


def _to_park(runtime: Runtime, message: OutgoingMessage) -> tuple[Parked, float]:
    """And for how long. A dispatcher sends a message with no ETA, so it must not have this one any sooner."""
    is_unsent = message.kind == WaitKind.UNSENT
    parked = to_parked(runtime, message.envelope, Wait(message.due, message.kind), is_indexed=not is_unsent)
    return parked, max(message.wait, GRACE) if is_unsent else message.wait


def publish_promptly(runtime: Runtime, messages: Sequence[OutgoingMessage]) -> int:
    """How many of the first messages the broker has taken. No sick broker makes this raise, or take a second."""
    publisher, pending = runtime.publisher, deque(messages)

    def take_a_turn() -> None:
        end = time.monotonic() + _TURN
        while pending and time.monotonic() < end:
            pending[0].publish(runtime)
            pending.popleft()

    try:
        publisher.within(_PING_WITHIN, publisher.get_ready)
        while pending:
            publisher.within(_PUBLISH_WITHIN, take_a_turn)
    except Exception as error:  # a dispatcher finds out whether the broker refuses the job for good
        report_failure("Cannot send a job now; it waits in the outbox", error)
    return len(messages) - len(pending)
