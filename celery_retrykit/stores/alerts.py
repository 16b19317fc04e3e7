"""What people are alerted to, and how far each channel has been told of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from celery_retrykit.stores.controls import Record


@dataclass(frozen=True, kw_only=True)
class Alert:
    #: "incident", "breaker", "batch", "late", "data_loss", "held_back", or one in alerts/silence.py.
    kind: str
    #: "opened", "returned", "grown" or "cleared".
    news: str
    #: An incident's fingerprint, the id of a breaker or a batch, or a digest of a queue's, worker's or task's name.
    ref: str
    title: str
    detail: str
    #: The jobs that it is about.
    count: int
    #: Of its page in the admin, or None without Django.
    link: str | None
    at: float


@dataclass(frozen=True, kw_only=True)
class AlertState(Record):
    """Something that is wrong, or was until lately."""

    kind = "matter"
    about: str
    ref: str
    subject: str
    since: float
    is_open: bool = False
    #: The count from which it is to grow tenfold, and whether that still follows its first surge.
    count: int = 0
    is_surging: bool = False
    #: Those that some channel has yet to be told.
    alerts: tuple[Alert, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Progress(Record):
    """Of one channel. Bad news and all-clears go apart, so that neither waits for the other's turn."""

    kind = "channel"
    #: The time of the last alert that it was told, and from when it may be told more.
    bad: tuple[float, float] = (0.0, 0.0)
    good: tuple[float, float] = (0.0, 0.0)
    failures: int = 0
    retry_at: float = 0.0


class Channel(NamedTuple):
    name: str
    #: Raises unless they have been delivered.
    send: Callable[[Sequence[Alert]], None]
    #: It gets each alert by itself and at once, and not one message a minute.
    is_one_by_one: bool = False


class Announcer(Protocol):
    """What the Django app adds to alerts."""

    def channels(self) -> list[Channel]: ...

    def link(self, kind: str, ref: str) -> str | None: ...

    def history_of(self, fingerprints: Sequence[str]) -> Mapping[str, tuple[bool, bool]]:
        """For each incident: whether it is announced, and whether it was ever cleared. Version 0.1 kept only these."""

    def mark(self, fingerprints: Sequence[str], is_open: bool) -> None:
        """Keep what `history_of` reads."""
