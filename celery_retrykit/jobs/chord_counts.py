"""Celery's own count of a chord, in the two result backends whose chords retrykit keeps."""

import math
from collections.abc import Iterator
from importlib import import_module
from typing import Any, NamedTuple

from celery import states
from celery.backends.redis import RedisBackend

from celery_retrykit.messages.canvas import ids_in, layout_of

_DJANGO = "django_celery_results.backends.database"


class Header(NamedTuple):
    """Each is None if the backend does not know it."""

    size: int | None = None
    layout: list[Any] | None = None
    #: Of the size, those from `add_to_chord`.
    added: int = 0


class Returned(NamedTuple):
    position: int | None
    task_id: str
    state: str
    result: Any


def counting_class(backend: Any) -> type | None:
    """The class that counts this backend's chords. None if it is not one of the two."""
    known = (each for each in type(backend).__mro__ if each is RedisBackend or each.__module__ == _DJANGO)
    return next(known, None)


def header_of(backend: Any, group_id: str) -> Header:
    if not isinstance(backend, RedisBackend):
        if (counter := _counters(group_id).first()) is None:
            return Header()
        layout = layout_of(counter.group_result(backend.app).results)
        return Header(len(list(ids_in(layout))), layout)
    size, added = (backend.client.get(backend.get_key_for_group(group_id, end)) for end in (".s", ".t"))
    saved = backend.restore_group(group_id, cache=False)
    return Header(int(size) if size else None, layout_of(saved.results) if saved else None, int(added or 0))


def returned(backend: Any, group_id: str, layout: list[Any] | None) -> Iterator[Returned]:
    if not isinstance(backend, RedisBackend):
        for position, task_id in enumerate(ids_in(layout or [])):
            if (meta := backend.get_task_meta(task_id, cache=False))["status"] == states.SUCCESS:
                yield Returned(position, task_id, meta["status"], meta["result"])
    elif backend._chord_zset:  # otherwise it has not kept the members' positions
        for text, score in backend.client.zrange(
            backend.get_key_for_group(group_id, ".j"), 0, -1, withscores=True
        ):
            _, task_id, state, result = backend.decode(text)
            yield Returned(int(score) if math.isfinite(score) else None, task_id, state, result)


def forget(backend: Any, group_id: str) -> None:
    """Celery removes its count only if it has completed the chord itself."""
    if isinstance(backend, RedisBackend):
        for end in (".s", ".j", ".t", ".d"):
            backend.delete(backend.get_key_for_group(group_id, end))
    else:
        _counters(group_id).delete()


def _counters(group_id: str) -> Any:
    return import_module(_DJANGO).ChordCounter.objects.filter(group_id=group_id)
