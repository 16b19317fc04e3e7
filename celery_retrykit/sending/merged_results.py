"""A duty: storing a unique job's result under the task ids of the sends that were merged with it at their commit."""

import time
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend

from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.outbox import need_database
from celery_retrykit.stores.unique import Merge

_POLL = 1.0
#: A job that has been waiting for long is looked at less often, but at least this often.
_LONGEST_GAP = 15.0
_GIVE_UP_AFTER = 7 * 86400.0


def share_results(runtime: Runtime) -> float:
    store = need_database(runtime).merged_sends
    for merge in (due := store.due()):
        age = time.time() - merge.since
        # First, so that a result which cannot be read holds up no other.
        store.put_off(merge, min(max(age / 10, _POLL / 2), _LONGEST_GAP))
        if age > _GIVE_UP_AFTER or _share(runtime, merge):
            store.remove(merge)
    return 0 if due else _POLL


def _share(runtime: Runtime, merge: Merge) -> bool:
    """False if the job has no result yet."""
    backend: Any = (runtime.task_named(merge.task_name) or runtime.app).backend
    if isinstance(backend, DisabledBackend | RPCBackend):  # no other process can read its results
        return True
    meta = backend.get_task_meta(merge.into, cache=False)
    if meta["status"] not in states.READY_STATES:
        return False
    for task_id in merge.task_ids:
        backend.store_result(task_id, meta["result"], meta["status"], meta.get("traceback"))
    return True
