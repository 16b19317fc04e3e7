"""Reading the signatures that a message carries: the steps after a job, and the chords that wait for it."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from celery_retrykit.messages.envelope import Envelope, UnreadableMessage

Signature = Mapping[str, Any]
#: The option of a chord's body that has its Stamp.
STAMP, STAMP_FORMAT = "retrykit_chord", 1
_PLACE = ("task_id", "group_id", "group_index")


class Stamp(NamedTuple):
    """What a chord's sender knows, and the result backend may forget."""

    group_id: str
    sent_at: float = 0.0
    #: None for a header that is a generator.
    size: int | None = None
    #: Only if some members end in a group: the members' task ids, nested as their results are. It is empty
    #: if they are too many for every message to carry.
    layout: list[Any] | None = None

    def dump(self) -> str:
        return json.dumps([STAMP_FORMAT, *self])

    @classmethod
    def of(cls, group_id: str, body: Signature) -> "Stamp":
        """Celery copies a body's options into the chords inside it, so the stamp may be another chord's."""
        version, *fields = json.loads(body["options"].get(STAMP) or "[0]")
        return cls(*fields) if version == STAMP_FORMAT and fields[0] == group_id else cls(group_id)


class Ahead(NamedTuple):
    """A chord that waits for a job."""

    group_id: str
    body: Signature


def chords_ahead(envelope: Envelope, trusted: bool = False) -> list[Ahead]:
    """Nearest first. None are found in a message that this process cannot open."""
    with suppress(UnreadableMessage):
        return chords_after(envelope.headers.get("group"), envelope.payload(trusted)[2])
    return []


def chords_after(group_id: str | None, options: Mapping[str, Any]) -> list[Ahead]:
    """`options` has the job's "chain" and "chord", as its request and its message do."""
    with suppress(AttributeError, LookupError, TypeError):  # Celery fails the job for such a signature
        return list({chord.group_id: chord for chord in _chords(group_id, options)}.values())
    return []


def _chords(group_id: str | None, options: Mapping[str, Any]) -> Iterator[Ahead]:
    for step in reversed(options.get("chain") or ()):
        yield from _chords_around(step)
    if group_id and (body := options.get("chord")):
        yield Ahead(group_id, body)
        yield from _chords_around(body)


def _chords_around(part: Signature) -> Iterator[Ahead]:
    for last in _parts(part)[-1:]:
        yield from _chords_around(last)
    yield from _chords(part["options"].get("group_id"), part["options"])


def steps_in(part: Signature) -> Iterator[Signature]:
    """The signatures of the tasks in a canvas, the first to run first."""
    if part.get("subtask_type") not in ("chain", "group", "chord"):
        yield part
    for inner in _parts(part):
        yield from steps_in(inner)


def without_arguments(part: Signature) -> dict[str, Any]:
    """Only the names and the ids of its tasks, and how they are put together."""
    kind, inner = part.get("subtask_type"), [without_arguments(each) for each in _parts(part)]
    options = {name: part["options"][name] for name in _PLACE if part["options"].get(name) is not None}
    if chain := part["options"].get("chain"):
        options["chain"] = [without_arguments(step) for step in chain]
    if body := part["options"].get("chord"):
        options["chord"] = without_arguments(body)
    kwargs = (
        {"header": inner[:-1], "body": inner[-1]} if kind == "chord" else {"tasks": inner} if inner else {}
    )
    return {"task": part["task"], "subtask_type": kind, "args": [], "kwargs": kwargs, "options": options}


def _parts(part: Signature) -> list[Signature]:
    kind, kwargs = part.get("subtask_type"), part.get("kwargs") or {}
    if kind == "chord":
        return [*_listed(kwargs["header"]), *_listed(kwargs.get("body"))]
    return _listed(kwargs["tasks"]) if kind in ("chain", "group") else []


def _listed(parts: Any) -> list[Signature]:
    return [parts] if isinstance(parts, Mapping) else list(parts or ())


def ids_in(layout: list[Any]) -> Iterator[str]:
    for entry in layout:
        yield from ids_in(entry) if isinstance(entry, list) else [entry]


def layout_of(results: Any) -> list[Any]:
    """The task ids of Celery's result objects, with a list for each group."""
    return [layout_of(result.results) if hasattr(result, "results") else result.id for result in results]


def is_nested(layout: list[Any] | None) -> bool:
    return layout == [] or any(isinstance(entry, list) for entry in layout or ())
