"""What Celery asks of the result backend as it sends, put off so that a backend that is down holds up no send."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from celery import states
from celery._state import task_join_will_block
from celery.backends.redis import RedisBackend, ResultConsumer
from celery.backends.rpc import RPCBackend

from celery_retrykit.caller.wrapping import wrap
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.publisher import BackendUnavailable
from celery_retrykit.messages.recorder import Recorder
from celery_retrykit.runtime import get_runtime


@dataclass
class PutOff:
    #: For the next message to carry.
    chord_sizes: dict[str, int] = field(default_factory=dict)


put_off: ContextVar[PutOff | None] = ContextVar("retrykit_put_off", default=None)


@contextmanager
def putting_off() -> Iterator[PutOff]:
    token = put_off.set(scope := put_off.get() or PutOff())
    try:
        yield scope
    finally:
        put_off.reset(token)


def install() -> None:
    wrap(ResultConsumer, "consume_from", _consume_from)
    wrap(ResultConsumer, "cancel_for", _cancel_for)
    wrap(ResultConsumer, "drain_events", _drain_events)
    wrap(RedisBackend, "set_chord_size", _set_chord_size)
    wrap(RPCBackend, "on_task_call", _on_task_call)


def forget_subscription(result: Any) -> None:
    """For an AsyncResult that is about to get another task id."""
    if isinstance(result.backend, RedisBackend):
        _unsubscribed(result.backend.result_consumer).discard(result.id)


def _unsubscribed(consumer: Any) -> set[str]:
    return vars(consumer).setdefault("retrykit_unsubscribed", set())  # type: ignore[no-any-return]


def _consume_from(consumer: Any, own: Any, task_id: str) -> None:
    if put_off.get():
        _unsubscribed(consumer).add(task_id)
    else:
        own(task_id)


def _cancel_for(consumer: Any, own: Any, task_id: str) -> None:
    """A result that nobody waited for needs no word to the server as it is collected."""
    was_put_off = task_id in _unsubscribed(consumer)
    _unsubscribed(consumer).discard(task_id)
    if not was_put_off or consumer.backend.get_key_for_task(task_id) in consumer.subscribed_to:
        own(task_id)


def _drain_events(consumer: Any, own: Any, *args: Any, **options: Any) -> Any:
    """Someone waits for a result, so subscribe now, and look for what was missed."""
    missed, has_found = _unsubscribed(consumer), False
    for task_id in list(missed):
        consumer.consume_from(task_id)
        meta = consumer.backend.get_task_meta(task_id)
        missed.discard(task_id)
        if meta["status"] in states.READY_STATES:
            consumer.on_state_change(meta, None)
            has_found = True
    return None if has_found else own(*args, **options)


def _set_chord_size(backend: Any, own: Any, group_id: str, size: int) -> None:
    if (scope := put_off.get()) is None:
        own(group_id, size)
        return
    try:
        get_runtime(backend.app).publisher.set_chord_size(group_id, size)
    except BackendUnavailable as error:
        warn_rarely("The result backend is down; a chord waits for it", error)
        scope.chord_sizes[group_id] = size


def _on_task_call(backend: Any, own: Any, producer: Any, task_id: str) -> None:
    if isinstance(producer, Recorder):
        producer.declare += [backend.binding] * (not task_join_will_block())
    else:
        own(producer, task_id)
