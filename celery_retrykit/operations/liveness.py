"""Whether one worker should be restarted. A server that is down is no reason, since a restart would not help."""

import time
from uuid import uuid4

from celery.utils.nodenames import default_nodename, host_format

from celery_retrykit.log import error_line
from celery_retrykit.operations.fleet import has_stopped, state_of
from celery_retrykit.operations.readiness import broker_trouble
from celery_retrykit.outages import is_outage
from celery_retrykit.policy.durations import in_words
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.dispatchers import Dispatcher, Dispatchers
from celery_retrykit.stores.worker_status import WorkerStatus

#: After an outage of the list's store, a live worker is back on the list within so many seconds.
LISTED_WITHIN = 4.0


def probe(runtime: Runtime, name: str) -> tuple[bool, str]:
    """Whether the worker passes, and why. The name is read as `celery worker -n` reads it."""
    runtime, name = runtime.detached, host_format(default_nodename(name))
    runtime.need_failures()
    assert runtime.dispatchers
    try:
        worker = _find(runtime.dispatchers, name)
    except Exception as error:
        if not is_outage(error):
            raise
        return True, f"Cannot tell, since the list of workers is out of reach ({error_line(error)})."
    if worker and not has_stopped(worker):
        return True, f"{name} is alive ({state_of(worker)})."
    if worker:
        return False, f"The main loop of {name} has not turned for {in_words(worker.silent_for)}."
    if trouble := broker_trouble(runtime):  # a worker is listed only once it has connected
        return True, f"Cannot tell. {trouble}"
    return False, f"No worker named {name} is alive. `retrykit workers` lists those that are."


def _find(store: Dispatchers, name: str) -> WorkerStatus | None:
    deadline = time.monotonic() + LISTED_WITHIN
    while not (named := [worker for worker in store.workers() if worker.name == name]):
        if time.monotonic() >= deadline:
            # This raises if the store refuses writes, in which case no worker can be on the list.
            store.renew(trial := Dispatcher(uuid4().hex, "", is_worker=False), [], 0)
            store.remove(trial.name)
            return None
        time.sleep(0.5)
    return min(named, key=lambda worker: worker.silent_for)
