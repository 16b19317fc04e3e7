"""Which dispatchers and workers are alive. Each keeps a mark of its own, and takes it away as it stops."""

import random
from collections.abc import Callable, Iterable, Sequence

from celery_retrykit.capture import digest
from celery_retrykit.runtime import Runtime

_EVERY, _LASTS = 5.0, 15.0
#: Processes that draw the same slot share a mark. If one stops, the other's is back within a beat.
_SLOTS = 16
#: The first two releases have this one mark, and add to it. This one sets it to a count that they do not reach.
_SHARED, _OURS = "dispatcher", 2**40
_DISPATCHER, _ANY_QUEUE = "dispatching", "working"


def _role(queue: str) -> str:
    return f"reading:{digest(queue)[:16]}"


class Presence:
    """A duty of each dispatcher. That of a worker has its `queues`."""

    def __init__(self, runtime: Runtime, queues: Callable[[], Iterable[str]] | None = None) -> None:
        self.runtime, self.queues = runtime, queues
        self._slot = random.randrange(_SLOTS)

    def __call__(self) -> float:
        if counters := self.runtime.counters:
            counters.put([_SHARED, *self._marks()], _OURS, _LASTS)
        return _EVERY

    def leave(self) -> None:
        if counters := self.runtime.counters:
            counters.clear(*self._marks())

    def _marks(self) -> list[str]:
        roles = [_DISPATCHER, *([_ANY_QUEUE, *map(_role, self.queues())] if self.queues else ())]
        return [f"{role}{self.runtime.scope.suffix}:{self._slot}" for role in roles]


def has_dispatcher(runtime: Runtime) -> bool:
    return not _absent(runtime, [_DISPATCHER])


def has_worker(runtime: Runtime) -> bool:
    return not _absent(runtime, [_ANY_QUEUE])


def unread(runtime: Runtime, queues: Sequence[str]) -> list[str]:
    """Those that no live worker reads."""
    absent = _absent(runtime, [_role(queue) for queue in queues])
    return [queue for queue in queues if _role(queue) in absent]


def _absent(runtime: Runtime, roles: Sequence[str]) -> set[str]:
    """None is, while a process of an earlier release is alive, since that does not say what it does."""
    if (counters := runtime.counters) is None:
        return set(roles)
    marks = {f"{role}{runtime.scope.suffix}:{slot}": role for role in roles for slot in range(_SLOTS)}
    absent = set(roles) - {marks[mark] for mark in counters.present(list(marks))}
    return absent if absent and counters.read(_SHARED) in (None, _OURS) else set()
