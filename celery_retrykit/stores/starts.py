"""Start marks, and the list of live workers.

A job that must not be repeated is acknowledged before its body runs. Its start mark is written first and holds the
whole message, so the job can still get a row if its worker dies.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol

START_FORMAT = 1
#: For how long an ended mark is kept if its worker never says that no copy of the message can come.
KEEP_IF_UNSURE = 7 * 86400.0


class MarkState(StrEnum):
    RUNNING = "running"
    ENDED = "ended"
    #: Its worker was taken for dead, and the job was given a row.
    CRASHED = "crashed"


@dataclass(frozen=True, slots=True)
class StartMark:
    #: The same for every copy of one message.
    key: str
    worker: str
    #: Differs for each delivery, so that a write which is tried twice can tell its own mark from another's.
    token: str = ""
    message: bytes = field(default=b"", repr=False)


class Unacked(NamedTuple):
    """Where kombu lists a message that a worker has taken from Redis and has not acknowledged."""

    tag: str
    messages_key: str
    index_key: str
    #: The worker made this key when it connected. If it is gone, Redis has lost its data.
    connected_key: str


class TakenBack(Exception):
    """The broker has put the message back for another worker."""


class Starts(Protocol):
    def ping(self) -> None:
        """Return once the store answers."""

    def begin(self, mark: StartMark) -> bool:
        """Write the mark. False if its key has a mark with another token, which is left as it is."""

    def has(self, key: str) -> bool: ...

    def end(self, key: str, worker: str) -> None:
        """Drop the message, and keep the key for KEEP_IF_UNSURE. A missing mark is made; a crashed one stays."""

    def close(self, keys: Sequence[str], worker: str, keep_for: float) -> set[str]:
        """As `end`, but keep the keys for these seconds, or not at all. Returns those that had crashed."""

    def crash(self, mark: StartMark) -> bool:
        """Drop the message of a dead worker's mark. False if the job has ended after all."""

    def running(self, worker: str, limit: int) -> list[StartMark]: ...


class Workers(Protocol):
    """Each worker counts its heartbeats here, and holds a connection that the server drops when its process dies."""

    def beat(self, worker: str) -> dict[str, int]:
        """Count a heartbeat, and return every worker's count. Any worker with a running mark is among them."""

    def beat_without_looking(self, worker: str) -> None: ...

    def connect(self, worker: str) -> None:
        """Open the worker's connection, in place of any that this process has opened before."""

    def connected(self, workers: Sequence[str]) -> set[str]: ...

    def forget(self, worker: str) -> None:
        """Take it off the list, unless it has a running mark."""
