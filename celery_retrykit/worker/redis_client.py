"""The patch "redis-client": kombu's Redis channel makes a client for each command, which costs more than that."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from kombu.transport import redis

from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses


def probe() -> None:
    uses(redis.Channel, "_put", "conn_or_acquire")


def install(worker: Worker) -> None:
    worker.runtime.publisher.prepare_channel = keep_one_client
    worker.on_connect.append(keep_one_client)


def keep_one_client(channel: Any) -> None:
    make = channel.conn_or_acquire
    if not isinstance(make, partial):
        with make() as client:
            channel.conn_or_acquire = partial(_given_or, client)


def _given_or(kept: Any, client: Any = None) -> AbstractContextManager[Any]:
    return nullcontext(client or kept)
