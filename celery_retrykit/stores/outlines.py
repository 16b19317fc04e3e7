"""A job's outline: the part of its workflow that its message tells of. That is the job itself, and all that follows.

An outline has task names and hashes of ids, and no arguments. So it needs no masking, encryption or erasure.
"""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

OUTLINE_FORMAT = 1
#: The step that Celery adds after a group which replaces a job.
COLLECTOR = "celery.accumulate"


@dataclass(slots=True)
class Step:
    #: The key that the job's tracked record has, or would have.
    key: str
    name: str
    #: How many steps before this one are left out of a long chain.
    skipped: int = 0


@dataclass(slots=True)
class Parallel:
    """A group, or the header of a chord."""

    key: str
    #: Those that are known. Each is a sequence of steps.
    members: list[list["Step | Parallel"]]
    #: For a group that is too large to list: how many jobs of each task it has.
    tasks: dict[str, int] = field(default_factory=dict)


Part = Step | Parallel


@dataclass(slots=True, kw_only=True)
class Outline:
    job: str
    parts: list[Part]
    #: How many replacements have led to this job.
    depth: int = 0
    #: The names of the job's own callbacks.
    on_success: list[str] = field(default_factory=list)
    #: The names of its own errbacks, and then those of each chord that waits for it, the nearest first.
    on_error: list[list[str]] = field(default_factory=list)

    @property
    def workflow(self) -> str:
        """The key of the last part, which every job of a workflow knows.

        Celery's `root_id` would not do: each member of a chord can be its own root, and a job that a body sends
        has the root of that body."""
        return self.parts[-1].key

    @property
    def group(self) -> str:
        """The key of the outermost group that the job is in. Empty if it is in none."""
        return self.parts[0].key if isinstance(self.parts[0], Parallel) else ""

    def dump(self) -> str:
        callbacks = {"on_success": self.on_success, "on_error": self.on_error}
        fields = {"job": self.job, "parts": _plain(self.parts), "depth": self.depth, **callbacks}
        return json.dumps({"v": OUTLINE_FORMAT, **fields}, separators=(",", ":"))

    @classmethod
    def load(cls, text: str | None) -> Self | None:
        fields = json.loads(text or "{}")
        if fields.pop("v", None) != OUTLINE_FORMAT:
            return None
        return cls(**fields | {"parts": _parts(fields["parts"])})


class Tally(NamedTuple):
    """So many of a workflow's rows, or of its tracked jobs, are alike."""

    group: str
    task_name: str
    #: A row's status, or a tracked job's state.
    state: str
    jobs: int


def steps_in(parts: list[Part]) -> Iterator[Step]:
    for part in parts:
        if isinstance(part, Step):
            yield part
        else:
            for member in part.members:
                yield from steps_in(member)


def tasks_in(parts: list[Part]) -> Counter[str]:
    """How many jobs of each task there are, listed or not."""
    tasks = Counter[str]()
    for part in parts:
        if isinstance(part, Step):
            tasks[part.name] += 1
        else:
            tasks.update(part.tasks or tasks_in([each for member in part.members for each in member]))
    return tasks


def _plain(parts: list[Part]) -> list[Any]:
    return [
        [part.key, part.name, part.skipped]
        if isinstance(part, Step)
        else {"key": part.key, "members": list(map(_plain, part.members)), "tasks": part.tasks}
        for part in parts
    ]


def _parts(plain: list[Any]) -> list[Part]:
    return [
        Step(*each)
        if isinstance(each, list)
        else Parallel(each["key"], list(map(_parts, each["members"])), each["tasks"])
        for each in plain
    ]
