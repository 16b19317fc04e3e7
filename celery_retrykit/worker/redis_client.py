"""The patch "redis-client": kombu's Redis channel makes a client for each command, which costs more than that."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

from kombu.transport import redis

from celery_retrykit.messages.publisher import Publisher
from celery_retrykit.worker.host import Worker
from celery_retrykit.worker.probing import uses


def probe() -> None:
    uses(redis.Channel, "_put", "conn_or_acquire")


def install(worker: Worker) -> None:
    speed_up(worker.runtime.publisher)
    worker.on_connect.append(keep_one_client)


def speed_up(publisher: Publisher) -> None:
    publisher.prepare_channel, publisher.pipeline = keep_one_client, _pipeline


def _pipeline(channel: Any, puts: Sequence[Callable[[], None]]) -> list[bool]:
    usual, spans = channel.conn_or_acquire, []
    with usual() as client, client.pipeline(transaction=False) as pipeline:
        channel.conn_or_acquire = partial(_given_or, pipeline)
        try:
            for put in puts:
                start = len(pipeline)
                with suppress(Exception):  # it is tried again by itself, and the error is reported then
                    put()
                    spans.append((put, start, len(pipeline)))
        finally:
            channel.conn_or_acquire = usual
        replies = pipeline.execute(raise_on_error=False)
    taken = {
        put for put, start, end in spans if not any(isinstance(r, Exception) for r in replies[start:end])
    }
    return [put in taken for put in puts]


def keep_one_client(channel: Any) -> None:
    make = channel.conn_or_acquire
    if not isinstance(make, partial):
        with make() as client:
            channel.conn_or_acquire = partial(_given_or, client)


def _given_or(kept: Any, client: Any = None) -> AbstractContextManager[Any]:
    return nullcontext(client or kept)
