"""Pauses and overrides, and how a worker's processes know them with no round trip for a job."""

import json
import math
import mmap
import struct
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from celery_retrykit.capture import digest
from celery_retrykit.stores.controls import Controls, Record, Stored, parse
from celery_retrykit.text import SEALED

#: A worker reads the pauses and overrides this often, in seconds.
POLL = 0.4
#: The most pauses, and the most overrides. With the limits on their texts, they fit in a worker's shared memory.
MOST_CONTROLS = 200
#: Starts the id under which a pause holds jobs.
PAUSE_HOLDERS = "pause"
_YEAR_9000 = datetime(9000, 1, 1, tzinfo=UTC).timestamp()
_SHARED_BYTES = 8 * 2**20
_HEAD = struct.Struct("II")


@dataclass(frozen=True, kw_only=True)
class Control(Record):
    by: str
    reason: str
    since: float
    until: float | None

    @property
    def is_on(self) -> bool:
        return self.until is None or time.time() < self.until

    @property
    def ends_at(self) -> datetime | None:
        """Version 0.2 took ends that no time zone can show."""
        return None if self.until is None else datetime.fromtimestamp(min(self.until, _YEAR_9000), UTC)


@dataclass(frozen=True, kw_only=True)
class Pause(Control):
    """A resume sets `until`. The record stays while its jobs are being released."""

    kind = "pause"
    #: A task's name, or a glob.
    pattern: str
    key: str | None
    #: The jobs a second at which they are released. With None, the pace rises.
    rate: float | None = None

    @property
    def holder(self) -> str:
        """Each environment's jobs are held under this and its suffix, so that none waits behind another's."""
        return PAUSE_HOLDERS + digest(self.id, self.environment)[:16]

    @property
    def title(self) -> str:
        return self.pattern + (f"[{self.key}]" if self.key else "")

    def covers(self, keys: Callable[[], set[str]]) -> bool:
        """Whether the pause applies to a job with these keys.

        If its key cannot be decrypted here, it applies to all.
        """
        return self.key is None or self.key.startswith(SEALED) or self.key in keys()

    def names(self, task_name: str) -> bool:
        return task_name == self.pattern or fnmatchcase(task_name, self.pattern)


@dataclass(frozen=True, kw_only=True)
class Override(Control):
    kind = "override"
    #: The name of a policy or of a task.
    name: str
    changes: dict[str, Any]


KINDS = (Pause.kind, Override.kind)


class ActiveControls(NamedTuple):
    pauses: tuple[Pause, ...] = ()
    overrides: tuple[Override, ...] = ()

    @classmethod
    def of(cls, found: list[Stored]) -> "ActiveControls":
        return cls(tuple(parse(Pause, found)), tuple(parse(Override, found)))

    @property
    def changes(self) -> dict[str, dict[str, Any]]:
        return {override.name: override.changes for override in self.overrides if override.is_on}


class ControlCache:
    """A worker's main process reads the pauses and overrides, and posts them in memory that its children inherit.

    A process that has inherited none reads them itself, when they are older than a poll. While the store is down, the
    last that were read stand.
    """

    def __init__(self, controls: Controls | None) -> None:
        self._controls, self._active = controls, ActiveControls()
        self._shared: mmap.mmap | None = None
        self._head, self._read_at = bytes(_HEAD.size), -math.inf

    def share(self) -> None:
        """Create the shared memory, before the first fork. From then on, the main process must call `post`."""
        self._shared = mmap.mmap(-1, _SHARED_BYTES)

    def post(self, stored: list[Stored]) -> None:
        found = self._controls.opened(stored) if self._controls else []
        if self._shared is None:
            self._active = ActiveControls.of(found)
        elif (head := _head_of(data := json.dumps(found).encode())) != self._shared[: _HEAD.size]:
            self._shared[: _HEAD.size + len(data)] = head + data

    def current(self) -> ActiveControls:
        if (shared := self._shared) is None:
            if time.monotonic() - self._read_at > POLL:
                self._read_at = time.monotonic()
                with suppress(Exception):
                    self.post(self._controls.store.read(KINDS) if self._controls else [])
        elif (head := shared[: _HEAD.size]) != self._head:
            data = shared[_HEAD.size : _HEAD.size + _HEAD.unpack(head)[0]]
            if _head_of(data) == head:  # or else it is being written
                self._active, self._head = ActiveControls.of(json.loads(data)), head
        return self._active


def _head_of(data: bytes) -> bytes:
    return _HEAD.pack(len(data), zlib.crc32(data))
