"""A unique job has its key from its send, or its requeue, until it ends in any way. The key also says when it runs."""

from celery_retrykit.messages.header import Header
from celery_retrykit.outages.reporting import unless_down
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.unique import Holder


def begin_attempt(runtime: Runtime, header: Header) -> bool:
    """False if the job must wait: the one from which it took the key is still running, or the store is down.

    If it ran without saying so, a transaction that commits meanwhile would be merged with a run that cannot see it.
    """
    if not (unique := header.unique) or unique.replaces or runtime.unique_keys is None:
        return True
    with unless_down("Unique jobs wait, since their keys cannot be reached"):
        return runtime.unique_keys.begin_attempt(unique.key, unique.holder or header.job)
    return False


def end_attempt(runtime: Runtime, header: Header) -> None:
    """For a job that will have another attempt, which will see whatever is committed until then."""
    if (unique := header.unique) and not unique.replaces and runtime.unique_keys:
        with unless_down("Cannot note that a unique job waits for its retry"):
            runtime.unique_keys.end_attempt(unique.key, unique.holder or header.job)


def free(runtime: Runtime, header: Header) -> None:
    if header.unique and runtime.unique_keys:
        runtime.unique_keys.free(header.unique.key, header.unique.holder or header.job)


def take_again(runtime: Runtime, header: Header, task_id: str) -> None:
    """For a requeue, which is sent even if another job has the key by now."""
    if (unique := header.unique) and runtime.unique_keys:
        holder = Holder(unique.holder or header.job, task_id)
        runtime.unique_keys.take(unique.key, None, holder, unique.ttl, None, 0)
