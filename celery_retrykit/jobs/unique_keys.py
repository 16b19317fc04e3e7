"""A unique job has its key from its send, or its requeue, until it ends in any way."""

from celery_retrykit.messages.header import Header
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.unique import Holder


def free(runtime: Runtime, header: Header) -> None:
    if header.unique and runtime.unique_keys:
        runtime.unique_keys.free(header.unique.key, header.unique.holder or header.job)


def take_again(runtime: Runtime, header: Header, task_id: str) -> None:
    """For a requeue, which is sent even if another job has the key by now."""
    if (unique := header.unique) and runtime.unique_keys:
        holder = Holder(unique.holder or header.job, task_id)
        runtime.unique_keys.take(unique.key, None, holder, unique.ttl, None, 0)
