"""A stored job's arguments, for people to read and to change."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

from celery import Task

from celery_retrykit.jobs.envelope import Envelope
from celery_retrykit.jobs.kit import Kit
from celery_retrykit.policy.errors import PolicyError
from celery_retrykit.redaction import Redactor, by_name, positional_names
from celery_retrykit.stores.failures import Row

#: An argument whose name nobody knows may be a secret.
_UNNAMED = "#*"


def signature_of(task: Task) -> inspect.Signature:
    signature: inspect.Signature = (
        task.durable.signature if hasattr(task, "durable") else inspect.signature(task.run)
    )
    return signature


@lru_cache(maxsize=1024)
def parameters_of(task: Task) -> list[str]:
    return positional_names(signature_of(task))


def own_secret_names(kit: Kit, task_name: str) -> tuple[str, ...]:
    """The names that settings and the task's policy add to those that look secret."""
    own = getattr(kit.app.tasks.get(task_name), "policy", None)
    try:
        return kit.settings.REDACT + kit.settings.registry.for_task(task_name, own).redact
    except PolicyError:
        return kit.settings.REDACT


class Arguments:
    """Raises UnreadableMessage for a message that only a worker may open."""

    def __init__(self, kit: Kit, row: Row, envelope: Envelope) -> None:
        self.kit, self.row, self.envelope = kit, row, envelope
        self.args, self.kwargs, self.workflow = envelope.payload()
        self.task = kit.app.tasks.get(envelope.task_name)
        self.parameters = row.parameters or (parameters_of(self.task) if self.task else [])
        self.named = by_name(self.parameters, self.args, self.kwargs)

    @cached_property
    def redactor(self) -> Redactor:
        """By the names that were secret when the job failed, and those that are now."""
        now = own_secret_names(self.kit, self.envelope.task_name)
        return Redactor([_UNNAMED, *self.row.redact, *now]).learn(self.named)

    @cached_property
    def masked(self) -> dict[str, Any]:
        return dict(self.redactor.value(self.named))

    def split(self, named: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The reverse of `named`: what was sent by position stays so, as far as it is still there."""
        kwargs, args = dict(named), []
        for name in list(self.named)[: len(self.args)]:
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
        return args, kwargs

    def misfit(self) -> str | None:
        """Why the arguments do not fit the task, as far as this process can tell."""
        if self.task is None:
            return None
        signature = signature_of(self.task)
        bind = signature.bind_partial if hasattr(self.task, "durable") else signature.bind
        try:
            bind(*self.args, **self.kwargs)
        except TypeError as error:
            return str(error)
        return None

    def changed_in(self, other: "Arguments") -> Sequence[str]:
        missing = object()
        names = self.named | other.named
        return [
            name
            for name in names
            if repr(self.named.get(name, missing)) != repr(other.named.get(name, missing))
        ]
