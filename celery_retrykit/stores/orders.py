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
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from celery_retrykit.capture import digest
from celery_retrykit.stores.controls import Controls, Record, Stored, parse
from celery_retrykit.stores.scope import PAUSED_LANES
from celery_retrykit.text import SEALED

#: A worker reads them this often.
POLL = 0.4
#: Of each kind. With the limits on their texts, they fit the memory that a worker shares.
MOST_ORDERS = 200
_SHARED_BYTES = 8 * 2**20
_HEAD = struct.Struct("II")


@dataclass(frozen=True, kw_only=True)
class Order(Record):
    by: str
    reason: str
    since: float
    until: float | None

    @property
    def is_on(self) -> bool:
        return self.until is None or time.time() < self.until


@dataclass(frozen=True, kw_only=True)
class Pause(Order):
    """A resume sets `until`. The record stays while its jobs are being released."""

    kind = "pause"
    #: A task's name, or a glob.
    pattern: str
    key: str | None
    #: The jobs a second at which they are released. With None, the pace rises.
    rate: float | None = None

    @property
    def lane(self) -> str:
        return PAUSED_LANES + digest(self.id, self.environment)[:5]

    @property
    def title(self) -> str:
        return self.pattern + (f"[{self.key}]" if self.key else "")

    def covers(self, keys: Callable[[], set[str]]) -> bool:
        """Whether it is for a job with these keys. One whose key cannot be decrypted here is for all."""
        return self.key is None or self.key.startswith(SEALED) or self.key in keys()

    def names(self, task_name: str) -> bool:
        return task_name == self.pattern or fnmatchcase(task_name, self.pattern)


@dataclass(frozen=True, kw_only=True)
class Override(Order):
    kind = "override"
    #: A policy's, or a task's.
    name: str
    changes: dict[str, Any]


class Orders(NamedTuple):
    pauses: tuple[Pause, ...] = ()
    overrides: tuple[Override, ...] = ()

    @classmethod
    def of(cls, found: list[Stored]) -> "Orders":
        return cls(tuple(parse(Pause, found)), tuple(parse(Override, found)))

    @property
    def changes(self) -> dict[str, dict[str, Any]]:
        return {override.name: override.changes for override in self.overrides if override.is_on}


class Board:
    """A worker's main process reads the orders, and posts them in memory that its children inherit.

    A process that has inherited none reads them itself, when they are older than a poll. While the store is down, the
    last that were read stand.
    """

    def __init__(self, controls: Controls | None) -> None:
        self._controls, self._orders = controls, Orders()
        self._shared: mmap.mmap | None = None
        self._head, self._read_at = bytes(_HEAD.size), -math.inf

    def share(self) -> None:
        """Before the first fork. From then on, `refresh` must be called."""
        self._shared = mmap.mmap(-1, _SHARED_BYTES)

    def refresh(self) -> float:
        self._read_at = time.monotonic()
        found = self._controls.read([Pause.kind, Override.kind]) if self._controls else []
        if self._shared is None:
            self._orders = Orders.of(found)
        elif (head := _head_of(data := json.dumps(found).encode())) != self._shared[: _HEAD.size]:
            self._shared[: _HEAD.size + len(data)] = head + data
        return POLL

    def current(self) -> Orders:
        if (shared := self._shared) is None:
            if time.monotonic() - self._read_at > POLL:
                with suppress(Exception):
                    self.refresh()
        elif (head := shared[: _HEAD.size]) != self._head:
            data = shared[_HEAD.size : _HEAD.size + _HEAD.unpack(head)[0]]
            if _head_of(data) == head:  # or else it is being written
                self._orders, self._head = Orders.of(json.loads(data)), head
        return self._orders


def _head_of(data: bytes) -> bytes:
    return _HEAD.pack(len(data), zlib.crc32(data))
