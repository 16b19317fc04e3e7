"""Making a job's outline from the signatures in its message."""

from collections.abc import Mapping
from typing import Any

import celery
from celery.utils.functional import maybe_list

from celery_retrykit.capture import digest
from celery_retrykit.messages.canvas import Signature
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.stores.outlines import Outline, Parallel, Part, Step, tasks_in
from celery_retrykit.stores.tracked import record_key
from celery_retrykit.text import one_line

#: A group with more jobs than this is counted, and its members are not listed.
MOST_LISTED = 24
#: In the message of a chord's body that never ran: the whole body, which may be more than one job.
STANDS_FOR = "retrykit_stands_for"
_LONGEST_CHAIN = 40
_MAPS = ("celery.map", "celery.starmap", "celery.chunks", "retrykit.map", "retrykit.starmap")
#: As it starts a chord, Celery gives the body the id of the header's group.
_BODY_GETS_THE_GROUP = celery.VERSION >= (5, 6)


def outline_of(envelope: Envelope, kwargs: Signature, embed: Signature, environment: str) -> Outline | None:
    """None for a job that stands alone."""
    headers = envelope.headers
    if not (any(embed.values()) or headers.get("group") or headers.get("replaced_task_nesting")):
        return None
    options = {"task_id": envelope.task_id, "group_id": headers.get("group"), **embed}
    options["group_index"] = headers.get("group_index")
    own = {"task": envelope.task_name, "kwargs": kwargs, "options": options}
    reader, errbacks = _Reader(environment), [embed.get("errbacks")]
    parts: list[Part] = []
    rest: Signature | None = embed.get(STANDS_FOR) or own
    while rest:
        sequence = [rest, *reversed(_options(rest).get("chain") or ())]
        more = _shortened([part for each in sequence for part in reader.parts(each)])
        parts = [Parallel(_header_key(more), [parts]), *more] if parts else more
        end = _end_of(sequence[-1])
        if rest := end.get("chord"):
            errbacks.append(_options(rest).get("link_error"))
        elif end.get("group_id") and end.get("group_index") is not None:
            key = reader.group_key(end["group_id"])
            parts = parts if parts[-1].key == key else [Parallel(key, [parts])]
    return Outline(
        job=record_key(envelope.task_id, environment),
        parts=parts,
        depth=int(headers.get("replaced_task_nesting") or 0),
        on_success=reader.names(embed.get("callbacks")),
        on_error=list(map(reader.names, errbacks)),
    )


class _Reader:
    def __init__(self, environment: str) -> None:
        self.environment = environment

    def group_key(self, group_id: object) -> str:
        return digest("group", str(group_id), self.environment)

    def names(self, signatures: Any) -> list[str]:
        parts = [part for each in maybe_list(signatures) or () for part in self.parts(each)]
        return list(tasks_in(parts))[:MOST_LISTED]

    def parts(self, signature: Signature, header_id: object = None) -> list[Part]:
        """`header_id` is given for the body of a chord."""
        kind, kwargs = signature.get("subtask_type"), signature.get("kwargs") or {}
        if kind == "chain":
            return [part for each in kwargs["tasks"] for part in self.parts(each, header_id)]
        if kind == "chord":
            header_id = _options(kwargs["header"]).get("task_id") or _options(signature).get("task_id")
            body = self.parts(kwargs["body"], header_id) if kwargs.get("body") else []
            return [self._parallel(_members(kwargs["header"]), _header_key(body)), *body]
        if kind == "group":
            members = _members(signature)
            group_id = (
                (members and _end_of(members[0]).get("group_id"))
                or (_BODY_GETS_THE_GROUP and header_id)
                or _options(signature).get("task_id")
            )
            return [self._parallel(members, self.group_key(group_id))]
        name = str(signature.get("task"))
        if name in _MAPS and "task" in kwargs:
            name = f"{kwargs['task']['task']} ({name.partition('.')[2]})"
        key = record_key(str(_options(signature).get("task_id")), self.environment)
        return [Step(key, one_line(name, 255))]

    def _parallel(self, signatures: list[Signature], key: str) -> Parallel:
        group = Parallel(key, list(filter(None, map(self.parts, signatures))))
        if (tasks := tasks_in([group])).total() > MOST_LISTED:
            group.members, group.tasks = [], dict(tasks.most_common(MOST_LISTED))
        return group


def _header_key(body: list[Part]) -> str:
    """Celery may give a chord's header another id as it starts, so the header is known by its body.

    The name is part of that, since a body that replaces itself with a chord passes its id on."""
    return digest("header", *(part.key + getattr(part, "name", "") for part in body[:1]))


def _options(signature: object) -> Signature:
    return (isinstance(signature, Mapping) and signature.get("options")) or {}


def _members(group: Any) -> list[Signature]:
    """Celery takes the members of a group inside a group for members of the outer one."""
    if not isinstance(group, Mapping):
        return [member for each in group for member in _members(each)]
    return _members(group["kwargs"]["tasks"]) if group.get("subtask_type") == "group" else [group]


def _end_of(signature: Signature) -> Signature:
    """The options that its last job will have, which say what group and chord the whole signature is in."""
    kind, kwargs = signature.get("subtask_type"), signature.get("kwargs") or {}
    last = (
        next(reversed(kwargs["tasks"]), None) if kind == "chain" else kind == "chord" and kwargs.get("body")
    )
    own = {name: value for name, value in _options(signature).items() if value is not None}
    return {**own, **_end_of(last)} if last else own


def _shortened(parts: list[Part]) -> list[Part]:
    """Without the middle of a long chain. Each step has an outline, and together they would be too large."""
    last = max((index for index, part in enumerate(parts) if isinstance(part, Step)), default=0)
    if last <= _LONGEST_CHAIN:
        return parts
    end = parts[last]
    assert isinstance(end, Step)
    end.skipped = last - _LONGEST_CHAIN
    return parts[:_LONGEST_CHAIN] + parts[last:]
