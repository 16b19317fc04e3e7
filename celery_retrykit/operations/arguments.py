"""A stored job's arguments, for people to read and to change."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol

from celery_retrykit.jobs.signatures import misfit, own_secret_names, parameters_of
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.redaction import UNNAMED, Redactor, by_name
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.failures import Row
from celery_retrykit.stores.parking import Parked


class Arguments:
    """A stored job's arguments. Raises UnreadableMessage for a message that only a worker may open."""

    def __init__(self, runtime: Runtime, row: Row | None, envelope: Envelope) -> None:
        self.runtime, self.row, self.envelope = runtime, row, envelope
        self.args, self.kwargs, self.workflow = envelope.payload()
        self.task = runtime.task_named(envelope.task_name)
        self.parameters = (row and row.parameters) or (parameters_of(self.task) if self.task else [])
        self.named = by_name(self.parameters, self.args, self.kwargs)

    @cached_property
    def redactor(self) -> Redactor:
        """Masks the names that were secret when the job failed, and the names that are secret now."""
        return self.redactor_with(self.named)

    def redactor_with(self, named: Mapping[str, Any]) -> Redactor:
        """As it would be if the job had these arguments."""
        now = own_secret_names(self.runtime, self.envelope.task_name)
        return self.runtime.settings.redactor([UNNAMED, *(self.row.redact if self.row else ()), *now]).learn(
            named
        )

    @cached_property
    def masked(self) -> dict[str, Any]:
        return dict(self.redactor.value(self.named))

    def split(self, named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The reverse of `named`. An argument that was sent by position stays positional where it can."""
        kwargs, args = dict(named), []
        for name in list(self.named)[: len(self.args)]:
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
        return args, kwargs

    def misfit(self) -> str | None:
        """Why the arguments do not fit the task, as far as this process can tell."""
        return misfit(self.task, self.args, self.kwargs) if self.task else None

    def changed_in(self, other: "Arguments") -> Sequence[str]:
        missing = object()
        names = self.named | other.named
        return [
            name
            for name in names
            if repr(self.named.get(name, missing)) != repr(other.named.get(name, missing))
        ]


class Listed(Protocol):
    """A row, or its model."""

    @property
    def job_id(self) -> str: ...
    @property
    def task_name(self) -> str: ...
    @property
    def redact(self) -> list[str]: ...
    @property
    def preview(self) -> str | None: ...


def redactor_for(runtime: Runtime, row: Listed) -> Redactor:
    """A redactor for a row's texts.

    They were masked when they were stored, so the message is opened only if more names have become secret since.
    """
    names = own_secret_names(runtime, row.task_name)
    redactor = runtime.settings.redactor(names)
    if not set(names) <= set(row.redact):
        with suppress(ValueError):  # for a message that only a worker may open, this is all that there is
            redactor.learn(json.loads(row.preview or "{}"))
        with suppress(UnreadableMessage):
            store = runtime.need_failures()
            return Arguments(
                runtime, store.get(row.job_id), runtime.codec.load(store.message(row.job_id))
            ).redactor
    return redactor


def redactor_for_parked(runtime: Runtime, job: Parked) -> Redactor:
    """A redactor for a parked job's part and the reason for its wait. It takes the secret values from the preview."""
    redactor = runtime.settings.redactor(own_secret_names(runtime, job.task_name))
    with suppress(ValueError):  # it could not be decrypted
        redactor.learn(json.loads((job.about and job.about.preview) or "{}"))
    return redactor
