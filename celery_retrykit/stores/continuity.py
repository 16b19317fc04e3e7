"""The record by which a deployment knows its own servers again. It is kept with the pauses and overrides."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Protocol

from celery_retrykit.stores.controls import Controls, Record


class DatabaseIdentity(NamedTuple):
    #: Changes when the tables are made anew, as from a dump. Empty if the database does not say.
    tables: str = ""
    #: A digest of its host and its name.
    address: str = ""
    #: A failover can take away its last writes.
    can_fail_over: bool = True


class Identity(Protocol):
    def read(self) -> DatabaseIdentity: ...


class Cause(StrEnum):
    #: A marker is ahead of the database.
    RESTORED = "restored"
    #: The database's tables are new, and no server knows it.
    COPIED = "copied"
    #: An address is new, and no server knows the database.
    MOVED = "moved"
    #: A marker is gone, and no process was there to see it go.
    UNSEEN = "unseen"


_EXPLANATIONS = {
    Cause.RESTORED: "The database is older than its broker remembers, so it was restored from a backup or is a copy.",
    Cause.COPIED: "The database was made from a dump, and the broker does not know it, so it may be a copy.",
    Cause.MOVED: (
        "The address of the broker or of the database has changed, and the broker does not know this database. "
        "Either the deployment has moved, or the database is a copy."
    ),
    Cause.UNSEEN: (
        "The broker or Redis is new or has lost its data, and no worker saw that happen, "
        "so retrykit cannot rule out that the database is an old copy."
    ),
}


class Decision(StrEnum):
    SEND = "send"
    KEEP_AS_ROWS = "keep_as_rows"

    @property
    def consequence(self) -> str:
        return (
            "A worker will send them."
            if self == Decision.SEND
            else "None will be sent, and each will have a row."
        )


@dataclass(frozen=True, kw_only=True)
class Doubt:
    """What the database said before this moment may be out of date, or be about another deployment."""

    cause: Cause
    #: By the clock of the process that noticed, and by the database's.
    at: float
    at_in_database: float
    #: What a person has decided, and the leader has yet to carry out.
    decision: Decision | None = None
    by: str = ""

    @property
    def holds_back(self) -> bool:
        """Whether the jobs that are stored in the database wait too, and not only those that are missing."""
        return self.cause != Cause.UNSEEN

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self.cause]


@dataclass(frozen=True, kw_only=True)
class Loss:
    """A server has lost its data, or the newest part of it."""

    server: str
    #: It happened between these two times.
    after: float
    before: float
    is_whole: bool


@dataclass(frozen=True, kw_only=True)
class Sighting:
    """What was last read of a marker. Its count never falls, unless its server loses data."""

    count: int
    #: Changes when the server restarts or fails over. Empty if the server does not say.
    run_id: str = ""


@dataclass(frozen=True, kw_only=True)
class ServerHistory(Record):
    kind = "servers"
    id: str = "history"
    #: The markers are named by it. A copy of the database takes a new one, so it never touches the original's.
    token: str
    #: Raised here first and then in the markers, every few seconds.
    count: int = 0
    counted_at: float = 0.0
    #: By the marker's role, "broker" or "redis", and then by a digest of where it is.
    sightings: dict[str, dict[str, Sighting]] = field(default_factory=dict)
    broker_addresses: tuple[str, ...] = ()
    database_tables: str = ""
    database_address: str = ""
    #: These three are by the database's clock. `tracking/continuity.py` explains them.
    broker_lost_at: float = 0.0
    broker_restarted: tuple[float, float] = (0.0, 0.0)
    redis_changed_at: float = 0.0
    losses: tuple[Loss, ...] = ()
    #: It waits for a person.
    doubt: Doubt | None = None
    #: The last doubt on which a person decided to send nothing.
    declined: Doubt | None = None
    #: What `held_before` was then.
    declined_before: float = 0.0

    def continues(self, earlier: "ServerHistory", slack: int = 0) -> bool:
        return self.token == earlier.token and self.count >= earlier.count - slack

    @property
    def held_before(self) -> float:
        """What was stored before this time is not sent without a person."""
        return self.doubt.at if self.doubt and self.doubt.holds_back else self.declined_before


def read_history(controls: Controls) -> ServerHistory | None:
    """Each environment has its own, and does not share the one that has no name."""
    own = (each for each in controls.all(ServerHistory) if each.environment == controls.scope.environment)
    return next(own, None)
