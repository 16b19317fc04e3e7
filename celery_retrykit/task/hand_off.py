"""Passing a durable call from its caller to the workers, in step with the caller's transaction."""

from functools import partial

from celery import Task

from celery_retrykit.jobs.sending import Outgoing, must_park, send
from celery_retrykit.log import warn_rarely
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.parking import ParkingStore
from celery_retrykit.task.eager import replay
from celery_retrykit.task.transactions import after_commit, open_transactions

_LEASE = 10.0


def hand_off(runtime: Runtime, task: Task, outgoing: Outgoing) -> None:
    """Keep the job if the caller's transaction commits. Raises if nothing can."""
    database = runtime.database
    if runtime.app.conf.task_always_eager:
        after_commit(partial(_run_eagerly, runtime, task, outgoing))
    elif database and open_transactions() == [database.alias]:
        # Parked inside the transaction, the job survives a crash right after the commit.
        parked = outgoing.parked(runtime.codec)
        database.parking.park(parked, outgoing.wait)
        after_commit(partial(_hurry, runtime, database.parking, parked.key, outgoing))
    else:
        after_commit(partial(send, runtime, outgoing))


def _run_eagerly(runtime: Runtime, task: Task, outgoing: Outgoing) -> None:
    if outgoing.when_kept:
        outgoing.when_kept()
    replay(runtime, task, outgoing.envelope)


def _hurry(runtime: Runtime, store: ParkingStore, key: str, outgoing: Outgoing) -> None:
    """Publish at once a job that need not be parked. Failing that, the dispatcher will."""
    try:
        if not must_park(runtime, outgoing) and (job := store.claim(key, _LEASE)):
            try:
                runtime.publisher.publish(outgoing.envelope, outgoing.wait)
            except Exception:
                store.release([job], outgoing.wait)
                raise
            store.remove([job])
    except Exception as error:
        warn_rarely("Cannot send a durable call now; a dispatcher will", error)
    if outgoing.when_kept:
        outgoing.when_kept()
