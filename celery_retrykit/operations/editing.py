"""A row's message with other arguments."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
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

_MOST_RECORDED = 50


class Edit(NamedTuple):
    message: bytes
    about: About
    #: For each argument that differs, its old and its new value, masked. None if it was added, or removed.
    values: dict[str, list[str | None]]


def edited(
    runtime: Runtime, row: Row, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> Edit | None:
    """None if the arguments are those that it has."""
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
    values = {
        one_line(name, 100): [one_line(repr(side[name]), 300) if name in side else None for side in sides]
        for name in changed[:_MOST_RECORDED]
    }
    about = describe(runtime, envelope, row.error_text, row=row)
    # Its history now has values that its arguments no longer have.
    return Edit(runtime.codec.dump(envelope), replace(about, terms=(*about.terms, INCOMPLETE)), values)
