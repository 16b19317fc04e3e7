"""Passing a durable call from its caller to the workers, in step with the caller's transaction."""

from functools import partial

from celery import Task

from celery_retrykit.jobs.header import HEADER
from celery_retrykit.jobs.kit import Kit
from celery_retrykit.jobs.sending import Outgoing, must_park, send
from celery_retrykit.log import warn_rarely
from celery_retrykit.settings import django_settings
from celery_retrykit.stores.parking import ParkingStore

_LEASE = 10.0


def in_transaction() -> bool:
    if django_settings() is None:
        return False
    from django.db import connection

    return connection.in_atomic_block


def hand_off(kit: Kit, task: Task, outgoing: Outgoing) -> None:
    """Keep the job if the caller's transaction commits. Raises if nothing can."""
    deliver = (
        partial(_run_eagerly, task, outgoing)
        if kit.app.conf.task_always_eager
        else partial(send, kit, outgoing)
    )
    if not in_transaction():
        deliver()
        return
    from django.db import DEFAULT_DB_ALIAS, transaction

    if kit.database and kit.database.alias == DEFAULT_DB_ALIAS and not kit.app.conf.task_always_eager:
        # Parked inside the transaction, the job survives a crash right after the commit.
        parked = outgoing.parked()
        kit.database.parking.park(parked, outgoing.wait)
        transaction.on_commit(partial(_hurry, kit, kit.database.parking, parked.key, outgoing))
    else:
        transaction.on_commit(deliver)


def _hurry(kit: Kit, store: ParkingStore, key: str, outgoing: Outgoing) -> None:
    """Publish at once a job that need not be parked. Failing that, the dispatcher will."""
    try:
        if not must_park(kit, outgoing.wait) and (job := store.claim(key, _LEASE)):
            try:
                kit.publisher.publish(outgoing.envelope, outgoing.wait)
            except Exception:
                store.release([job], outgoing.wait)
                raise
            store.remove([job])
    except Exception as error:
        warn_rarely("Cannot send a durable call now; a dispatcher will", error)


def _run_eagerly(task: Task, outgoing: Outgoing) -> None:
    envelope = outgoing.envelope
    args, kwargs, _ = envelope.payload(trusted=True)
    headers = {key: value for key, value in envelope.headers.items() if key.startswith(HEADER)}
    task.apply(
        args,
        kwargs,
        task_id=envelope.task_id,
        retries=envelope.headers["retries"],
        headers=headers,
        throw=False,
    )
