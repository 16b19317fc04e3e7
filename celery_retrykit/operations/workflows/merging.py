"""Putting a workflow's shape together. Each of its jobs knows only itself and what follows it."""

from collections.abc import Iterable
from copy import deepcopy

from celery_retrykit.stores.outlines import Outline, Parallel, Part, Step, steps_in


def shape_of(outlines: Iterable[Outline]) -> list[Part]:
    """The earliest jobs know the most, so they go first. A replacement goes after the job that it replaced."""
    shape: list[Part] = []
    for outline in sorted(outlines, key=lambda each: (each.depth, -_length(each.parts))):
        shape = _merged(shape, deepcopy(outline.parts))
    return shape


def _length(parts: list[Part]) -> int:
    return sum(
        1 + part.skipped if isinstance(part, Step) else max(map(_length, part.members), default=1)
        for part in parts
    )


def _merged(known: list[Part], new: list[Part]) -> list[Part]:
    """A part that is not known yet goes just before the next one that is."""
    known, new = _ending_like(known, new), _ending_like(new, known)
    place = len(known)
    for part in reversed(new):
        same = next((index for index in reversed(range(place)) if _is_same(known[index], part)), None)
        if same is None:
            known.insert(place, part)
        else:
            place = same
            _update(known[place], part)
    return known


def _ending_like(parts: list[Part], other: list[Part]) -> list[Part]:
    """If a member ends with a group, Celery tells the jobs in that group that they are members themselves."""
    end = other[-1] if other else None
    if parts and isinstance(parts[-1], Step) and isinstance(end, Parallel) and parts[-1].key in _keys([end]):
        return [Parallel(end.key, [parts])]
    return parts


def _is_same(one: Part, other: Part) -> bool:
    if isinstance(one, Parallel) and isinstance(other, Parallel):
        return one.key == other.key or not _keys([one]).isdisjoint(_keys([other]))
    return one.key == other.key


def _update(known: Part, new: Part) -> None:
    if isinstance(known, Step) and isinstance(new, Step):
        known.name, known.skipped = new.name, min(known.skipped, new.skipped)
    elif isinstance(known, Parallel) and isinstance(new, Parallel):
        known.tasks = known.tasks or new.tasks
        for member in new.members:
            keys = _keys(member)
            same = [index for index, each in enumerate(known.members) if not keys.isdisjoint(_keys(each))]
            for index in reversed(same):
                member = _merged(known.members.pop(index), member)
            known.members.insert(same[0] if same else len(known.members), member)


def _keys(parts: list[Part]) -> set[str]:
    return {step.key for step in steps_in(parts)}
