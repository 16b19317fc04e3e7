"""The one way to send a message. `submit` decides when it goes:

- now, if the message follows no open transaction;
- in this transaction, if that is on the outbox's database. It is stored there, and published after the commit;
- by a dispatcher, if that transaction is managed by hand, since nothing tells of its commit;
- after the commit, if the transaction is on another database, or cannot write just now.
"""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial

from celery_retrykit.jobs import tracking
from celery_retrykit.log import warn_rarely
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending import outbox, unique
from celery_retrykit.sending.message import Fallback, OutgoingMessage
from celery_retrykit.sending.transactions import transactions
from celery_retrykit.stores.waits import Wait
from celery_retrykit.waiting.parking import first_that_works, park, park_anywhere

#: The longest wait on an ETA when a long wait cannot be parked.
_HOP = 30.0
_report_failed_publish = partial(report_failure, "Cannot publish a job, so it is parked until it can be")


class Follows(Enum):
    """Which of its sender's transactions must commit, for a job to be sent."""

    #: For what a worker sends on, and for `retry` and `replace`, whose exception rolls a transaction back.
    NO_TRANSACTION = auto()
    #: For `delay_on_commit`, as in Celery.
    DEFAULT_DATABASE = auto()
    EVERY_DATABASE = auto()


def submit(
    runtime: Runtime,
    message: OutgoingMessage,
    follows: Follows = Follows.NO_TRANSACTION,
    on_failed_publish: Callable[[Exception], None] = _report_failed_publish,
) -> None:
    """Raises if nothing can keep the message. `on_failed_publish` hears why one is parked in place of the broker."""
    if message.fallback is Fallback.OUTBOX and not message.when_judged:
        outbox.need_database(runtime)
    awaited = awaited_transactions(runtime, follows)
    if not awaited:
        _send_now(runtime, message, on_failed_publish, is_after_a_commit=False)
    elif not (_can_join(runtime, awaited) and _join(runtime, message)):
        transactions().after_commit(partial(_send_now, runtime, message, on_failed_publish, True), awaited)


def awaited_transactions(runtime: Runtime, follows: Follows) -> list[str]:
    """The aliases of their databases."""
    if follows is Follows.NO_TRANSACTION:
        return []
    if runtime.database and transactions().is_manual(runtime.database.alias):
        aliases = [runtime.database.alias]
    else:
        aliases = transactions().open()
    return aliases if follows is Follows.EVERY_DATABASE else [each for each in aliases if each == "default"]


def _can_join(runtime: Runtime, awaited: list[str]) -> bool:
    if runtime.database is None:
        return False
    if awaited != [alias := runtime.database.alias]:
        warn_rarely(outbox.NOT_JOINED, PolicyError(f"it is on {awaited}; the outbox is in {alias!r}"))
    return awaited == [alias]


def _join(runtime: Runtime, message: OutgoingMessage) -> bool:
    if message.when_judged:
        return unique.join(runtime, message)
    if (is_stored := outbox.join(runtime, message)) and message.when_kept:
        message.when_kept()
    return is_stored


def _send_now(
    runtime: Runtime,
    message: OutgoingMessage,
    on_failed_publish: Callable[[Exception], None],
    is_after_a_commit: bool,
) -> None:
    if message.when_judged:
        unique.send_now(runtime, message, is_after_a_commit)
    elif message.fallback is Fallback.OUTBOX:
        outbox.send_now(runtime, message)
    elif message.must_park(runtime):
        wait = Wait(message.due, message.kind)
        stores = [partial(park, runtime, store, message.envelope, wait) for store in runtime.parking]
        first_that_works([*stores, partial(_hop, runtime, message)])
    else:
        try:
            message.publish(runtime)
        except Exception as error:  # whatever is wrong, the job must be kept
            if message.fallback is Fallback.ROW:
                raise
            on_failed_publish(error)
            if not runtime.parking:
                raise
            park_anywhere(runtime, message.envelope, Wait(message.due, message.kind))
    if message.when_kept:
        message.when_kept()


def _hop(runtime: Runtime, message: OutgoingMessage) -> None:
    """No store takes the job, so it spends its long wait in short ones on the broker."""
    envelope = message.envelope
    if message.wait > _HOP:
        envelope = envelope.with_headers(envelope.header().but(not_before=message.due))
    runtime.publisher.publish(envelope, min(message.wait, _HOP))
    tracking.note_queued(runtime, envelope, min(message.wait, _HOP))
