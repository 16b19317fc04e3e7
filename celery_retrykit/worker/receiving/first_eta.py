"""The patch "first-eta": parks a message whose ETA is far off, which Celery would keep in the worker's memory."""

import time
from functools import partial
from typing import Any

from celery import Task
from celery.worker import state, strategy

from celery_retrykit.capture import digest
from celery_retrykit.execution.cover import cover_of, next_header
from celery_retrykit.execution.items import MAP_TASKS
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.envelope import seconds_of
from celery_retrykit.messages.header import HEADER, Header
from celery_retrykit.messages.sequence import sequence_of
from celery_retrykit.stores.waits import Wait, WaitKind
from celery_retrykit.waiting.parking import is_too_long_for_a_worker, park_anywhere
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses
from celery_retrykit.worker.receiving.deliveries import envelope_of

#: Celery's delayed delivery counts whole seconds, so its messages arrive up to this much before their ETA.
_NEAR = 1.0


def probe() -> None:
    uses(strategy, "default", "eta", "call_at")


def install(worker: Worker) -> None:
    worker.on_eta.append(partial(_park, worker))


def _park(worker: Worker, task: Task, message: Any) -> bool:
    """False leaves the message to Celery, which also reports one that is revoked, expired or malformed."""
    if task.name in MAP_TASKS.values():  # no search or erasure would find its items in a parked message
        return False
    runtime = worker.runtime
    try:
        now, eta = time.time(), str(message.headers["eta"])
        due = seconds_of(message.headers["eta"], runtime.app.timezone)
        is_near = due - now <= min(_NEAR, runtime.settings.PARK_AFTER)
        if is_near or not is_too_long_for_a_worker(runtime, due - now):
            return False
        envelope = envelope_of(runtime, message, message.headers)
        header, expires = envelope.header(), envelope.time_in("expires", runtime.app.timezone)
        if header.is_drained or envelope.task_id in state.revoked or (expires and expires < now):
            return False
        if worker.jobs and worker.jobs.cancellations.has(envelope.task_id, sequence_of(envelope.headers)):
            return False
        if not Header.is_of(str(message.headers.get(HEADER)), envelope.task_id):
            # The same id for the same message, should it be delivered again after it was parked.
            header = header.but(
                job=digest(envelope.task_id, eta, str(envelope.body[:4096]), envelope.route.queue)
            )
        is_first = not (header.started or header.generation or header.work or header.not_before)
        header = header.but(is_plain=cover_of(task).is_plain, eta=header.eta or (eta if is_first else None))
        kind = WaitKind.SCHEDULED if is_first and envelope.attempt == 1 else WaitKind.RETRY
        envelope = envelope.with_headers(header, **next_header(runtime, task, sequence_of(envelope.headers)))
        park_anywhere(runtime, envelope, Wait(due, kind))
    except Exception as error:
        warn_rarely("Cannot park a scheduled job, so it waits in this worker", error)
        return False
    return True
