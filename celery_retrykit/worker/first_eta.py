"""The patch "first-eta": parks a message whose ETA is far off, which Celery would keep in the worker's memory."""

import time
from functools import partial
from typing import Any

from celery import Task
from celery.worker import state, strategy

from celery_retrykit.capture import digest
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.jobs.sending import Outgoing, first_that_works, park
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.envelope import seconds_of
from celery_retrykit.messages.header import HEADER, Header
from celery_retrykit.runtime import Runtime
from celery_retrykit.worker.deliveries import envelope_of
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses


def probe() -> None:
    uses(strategy, "default", "eta", "call_at")


def install(worker: Worker) -> None:
    worker.on_eta.append(partial(_park, worker.runtime))


def _park(runtime: Runtime, task: Task, message: Any) -> bool:
    """False leaves the message to Celery, which also reports one that is revoked, expired or malformed."""
    try:
        now, eta = time.time(), str(message.headers["eta"])
        if (
            due := seconds_of(message.headers["eta"], runtime.app.timezone)
        ) - now <= runtime.settings.PARK_AFTER:
            return False
        envelope = envelope_of(runtime, message, message.headers)
        header, expires = envelope.header(), envelope.time_in("expires", runtime.app.timezone)
        if header.is_drained or envelope.task_id in state.revoked or (expires and expires < now):
            return False
        if not Header.is_of(str(message.headers.get(HEADER)), envelope.task_id):
            # The same id for the same message, should it be delivered again after it was parked.
            header = header.but(
                job=digest(envelope.task_id, eta, str(envelope.body[:4096]), envelope.route.queue)
            )
        is_first = not (header.started or header.generation or header.work or header.not_before)
        header = header.but(is_plain=cover_of(task).is_plain, eta=header.eta or (eta if is_first else None))
        why = "scheduled" if is_first and envelope.attempt == 1 else "retry"
        outgoing = Outgoing(envelope.with_headers(header), due, why)
        first_that_works([partial(park, runtime, store, outgoing) for store in runtime.parking])
    except Exception as error:
        warn_rarely("Cannot park a scheduled job, so it waits in this worker", error)
        return False
    return True
