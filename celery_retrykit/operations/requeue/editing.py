"""A row's message with other arguments."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice, takewhile
from operator import eq
from typing import Any, NamedTuple

from kombu.exceptions import EncodeError

from celery_retrykit.jobs.describing import describe
from celery_retrykit.messages.envelope import UnreadableMessage
from celery_retrykit.operations.arguments import Arguments
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row
from celery_retrykit.stores.index import INCOMPLETE, About
from celery_retrykit.text import one_line

_MOST_RECORDED, _LONGEST = 50, 300
#: How much of a long text is shown on each side of its change.
_AROUND = 30
_ABSENT = object()


class Edit(NamedTuple):
    message: bytes
    about: About
    #: The old and the new value at each changed path, masked. A value is None where the path is absent.
    values: dict[str, list[str | None]]


def edited(
    runtime: Runtime, row: Row, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> Edit | None:
    """Prepare a change of the job's arguments. Returns None if they are the same as before."""
    if isinstance(args, str | bytes | Mapping) or not isinstance(kwargs, Mapping | None):
        raise RequeueError("args must be a list, and kwargs a dict.")
    try:
        envelope = runtime.codec.load(runtime.need_failures().message(row.job_id))
        old, new = (Arguments(runtime, row, e) for e in (envelope, envelope.with_arguments(args, kwargs)))
    except (UnreadableMessage, EncodeError) as error:
        raise RequeueError(f"The arguments cannot be changed. {error}") from error
    if misfit := new.misfit():
        raise RequeueError(f"The arguments do not fit {row.task_name}: {misfit}.")
    if not (changed := old.changed_in(new)) and len(old.args) == len(new.args):
        return None
    envelope = new.envelope.with_headers(new.envelope.header().but(history=()))  # the row has its errors

    if changed and (header := envelope.header()).unique:  # its key stood for the old arguments
        envelope = envelope.with_headers(header.but(unique=None))
    redactor = old.redactor.learn(new.named)
    sides = [redactor.value(each.named) for each in (old, new)]
    places = (
        place
        for name in changed
        for place in _differences(name, *(side.get(name, _ABSENT) for side in sides))
    )
    values = {one_line(path, 100): _in_brief(*pair) for path, pair in islice(places, _MOST_RECORDED)}
    about = describe(runtime, envelope, row.error_text, row=row)
    # The row's history now holds the old values, which its search terms do not cover.
    return Edit(runtime.codec.dump(envelope), replace(about, terms=(*about.terms, INCOMPLETE)), values)


def _differences(path: str, old: Any, new: Any) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """The deepest places at which two values differ. If only a secret has changed, that is the value itself."""
    before, after = _parts(old), _parts(new)
    pairs = (
        {}
        if before is None or after is None
        else {name: (before.get(name, _ABSENT), after.get(name, _ABSENT)) for name in {**before, **after}}
    )
    changed = {name: pair for name, pair in pairs.items() if repr(pair[0]) != repr(pair[1])}
    is_shifted = isinstance(old, list) and isinstance(new, list) and len(old) != len(new) and len(changed) > 1
    if is_shifted or not changed:
        yield path, (old, new)
        return
    for name, pair in changed.items():
        yield from _differences(f"{path}.{name}", *pair)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, str | bytes):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return (
        dict(enumerate(value)) if isinstance(value, list) else value if isinstance(value, Mapping) else None
    )


def _in_brief(old: Any, new: Any) -> list[str | None]:
    """Of long values, only what is around their difference."""
    texts = ["" if value is _ABSENT else repr(value) for value in (old, new)]
    if max(map(len, texts)) > _LONGEST and (start := _shared(*texts) - _AROUND) > 0:
        texts = [f"...{text[start:]}" for text in texts]
    if max(map(len, texts)) > _LONGEST and (end := _shared(*(text[::-1] for text in texts)) - _AROUND) > 0:
        texts = [f"{text[:-end]}..." for text in texts]
    return [one_line(text, _LONGEST) or None for text in texts]


def _shared(one: str, other: str) -> int:
    """How many of their first characters are the same."""
    return sum(1 for _ in takewhile(bool, map(eq, one, other)))
