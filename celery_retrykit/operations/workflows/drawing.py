"""A workflow's drawing: a box for each job, with its state. The console shows the boxes, and commands print them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from celery_retrykit.operations.workflows.members import Member, Members
from celery_retrykit.operations.workflows.merging import shape_of
from celery_retrykit.stores.outlines import COLLECTOR, Parallel, Part, Step
from celery_retrykit.text import count_of

NOT_STARTED, NOT_KNOWN = "not started", "not known"
_SUCCEEDED = ("succeeded", "recovered")
_ORDER = (
    "failed",
    "never ran",
    "discarded",
    "held",
    "waiting",
    "running",
    "queued",
    "unsent",
    "recovered",
    "succeeded",
)


@dataclass
class JobBox:
    name: str
    state: str
    #: None for a job that has neither a row nor a record.
    member: Member | None
    is_this: bool
    #: How many steps before this one are left out.
    skipped: int
    #: Of the job's page, where the console draws it.
    address: str = ""


@dataclass
class GroupBox:
    title: str
    #: All that are known or, where there are `counts`, a few.
    members: list[list["JobBox | GroupBox"]]
    #: For a large group: each task, and how many of its jobs are in each state.
    counts: dict[str, dict[str, int]]

    def each_count(self) -> list[tuple[str, dict[str, int]]]:
        """For a template, in which `counts.items` would find a task that is named "items"."""
        return list(self.counts.items())


Box = JobBox | GroupBox


class Drawing:
    def __init__(self, members: Members) -> None:
        self.members = members
        known = sorted(members.by_key.values(), key=lambda each: (each.job.task_name, each.job.preview))
        #: The steps and groups that follow a job which has not succeeded, each with that job's depth.
        self._awaited: dict[str, int] = {}
        #: The names of the tasks that maps run.
        self._names: dict[str, str] = {}
        for each in known:
            for part in _each_part(each.outline.parts if each.outline else []):
                if isinstance(part, Step) and part.key == each.key:
                    self._names[each.job.task_name] = part.name
                elif each.outline and each.state not in _SUCCEEDED:
                    self._awaited[part.key] = max(self._awaited.get(part.key, 0), each.outline.depth)
        self.boxes = self._sequence(shape_of(each.outline for each in known if each.outline), False)

    @property
    def is_worth_showing(self) -> bool:
        """One box alone says nothing. Celery sends even a single errback as a group."""
        has_counts = any(isinstance(box, GroupBox) and box.counts for box in self.boxes)
        return has_counts or len(list(jobs_in(self.boxes))) > 1 or bool(self._callbacks())

    @property
    def notes(self) -> list[str]:
        untracked = (
            "This job is not tracked, so jobs before it and beside it are shown only if they have a row."
        )
        return self._callbacks() + ([] if self.members.is_tracked else [untracked])

    def _callbacks(self) -> list[str]:
        if not (outline := self.members.this.outline):
            return []
        each_kind = {
            "When this job succeeds": outline.on_success,
            "When this job gives up": outline.on_error[0],
            "When its chord fails": [name for names in outline.on_error[1:] for name in names],
        }
        return [f"{when}: {', '.join(dict.fromkeys(names))}." for when, names in each_kind.items() if names]

    def _sequence(self, parts: list[Part], has_ended: bool) -> list[Box]:
        """`has_ended` says that a later step has succeeded, and so all of these have."""
        boxes: list[Box] = []
        for part in reversed(parts):
            box = self._job(part, has_ended) if isinstance(part, Step) else self._group(part, has_ended)
            has_ended = has_ended or any(each.state in _SUCCEEDED for each in jobs_in([box]))
            boxes.append(box)
        return boxes[::-1]

    def _job(self, step: Step, has_ended: bool) -> JobBox:
        member = self.members.by_key.get(step.key)
        state = member.state if member else self._presumed(step, has_ended)
        depth = member.outline.depth if member and member.outline else 0
        if state == "succeeded" and depth < self._awaited.get(step.key, 0):
            state = NOT_STARTED  # a job was replaced, and the last step of its replacement has its id
        name = "Celery collects the results" if step.name == COLLECTOR else step.name
        return JobBox(name, state, member, step.key == self.members.this.key, step.skipped)

    def _presumed(self, part: Part, has_ended: bool) -> str:
        return "succeeded" if has_ended else NOT_STARTED if part.key in self._awaited else NOT_KNOWN

    def _group(self, group: Parallel, has_ended: bool) -> GroupBox:
        members = [self._sequence(each, has_ended) for each in group.members]
        if not (group.tasks or group.key in self.members.large):
            return GroupBox("At the same time", members, {})
        counts = defaultdict[str, Counter[str]](Counter)
        for task, states in self.members.counts.get(group.key, {}).items():
            counts[self._names.get(task, task)].update(states)
        for box in () if counts else (box for each in members for box in jobs_in(each)):
            counts[box.name][box.state] += 1
        has_begun = bool(counts)
        for task, jobs in group.tasks.items():
            state = NOT_KNOWN if has_begun and not has_ended else self._presumed(group, has_ended)
            counts[task][state] += max(jobs - counts[task].total(), 0)
        order = (*_ORDER, NOT_STARTED, NOT_KNOWN)
        is_whole = group.tasks or self.members.is_tracked
        return GroupBox(
            f"A group of {'' if is_whole else 'at least '}{count_of(sum(map(Counter.total, counts.values())))}",
            [each for each in members if any(box.is_this or box.state == "failed" for box in jobs_in(each))],
            {task: {s: counts[task][s] for s in order if counts[task][s]} for task in sorted(counts)},
        )


def _each_part(parts: list[Part]) -> Iterator[Part]:
    for part in parts:
        yield part
        for member in part.members if isinstance(part, Parallel) else ():
            yield from _each_part(member)


def jobs_in(boxes: list[Box]) -> Iterator[JobBox]:
    for box in boxes:
        if isinstance(box, JobBox):
            yield box
        else:
            for member in box.members:
                yield from jobs_in(member)


def as_lines(boxes: list[Box]) -> Iterator[str]:
    """One line for each step. A dash begins each member of a group."""
    for box in boxes:
        if isinstance(box, JobBox):
            if box.skipped:
                yield f"({count_of(box.skipped, 'more step')})"
            task_id = f" [{box.member.job.task_id}]" if box.member else ""
            yield f"{box.name}: {box.state}{task_id}{'  <- this job' if box.is_this else ''}"
            continue
        yield f"{box.title}:"
        for task, states in box.counts.items():
            yield f"  {task}: {', '.join(f'{jobs:,} {state}' for state, jobs in states.items())}"
        for member in box.members:
            yield from (f"  {' ' if index else '-'} {line}" for index, line in enumerate(as_lines(member)))


def as_data(boxes: list[Box]) -> list[dict[str, Any]]:
    """For JSON."""
    return [
        {
            "task": box.name,
            "state": box.state,
            "task_id": box.member and box.member.job.task_id,
            "is_this_job": box.is_this,
            "steps_left_out_before": box.skipped,
        }
        if isinstance(box, JobBox)
        else {"members": list(map(as_data, box.members)), "counts": box.counts}
        for box in boxes
    ]
