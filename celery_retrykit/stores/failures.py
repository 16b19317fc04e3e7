"""The failure store: one row for each job that gave up."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Protocol

from celery_retrykit.stores.index import About, Wanted
from celery_retrykit.stores.outlines import Outline, Tally
from celery_retrykit.stores.sealing import Keyring, changed
from celery_retrykit.stores.tracked import record_key

ROW_FORMAT = 1
PRIVATE_IN_HISTORY = frozenset({"message", "values"})


class Status(StrEnum):
    FAILED = "failed"
    REQUEUED = "requeued"
    RESOLVED = "resolved"
    RECOVERED = "recovered"
    DISCARDED = "discarded"


#: The state of a row that was discarded by a cancel while its job waited. It can be requeued.
CANCELLED = "cancelled"


def ends_in_a_cancel(history: list[dict[str, Any]]) -> bool:
    """Whether a discarded row with this history was cancelled."""
    ends = (event["event"] for event in reversed(history) if event["event"] in (CANCELLED, Status.DISCARDED))
    return next(ends, None) == CANCELLED


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    job_id: str
    #: How often the job has been requeued.
    generation: int = 0
    #: How often the row has been saved.
    revision: int = 0
    task_id: str
    task_name: str
    queue: str
    status: str
    reason: str
    attempts: int
    exception_type: str
    exception_message: str
    traceback: str
    fingerprint: str
    failed_at: datetime
    #: When the status last changed.
    changed_at: datetime
    history: list[dict[str, Any]] = field(default_factory=list)
    #: Set until the broker has taken the row's message. It is the time from which any process may send it.
    send_at: float | None = None
    holds_chord: bool = False
    #: The later steps of the job's chain, whose results Celery failed along with the job's.
    linked_ids: list[str] = field(default_factory=list)
    #: The task's positional parameters and its secret names, for processes that do not import it.
    parameters: list[str] = field(default_factory=list)
    redact: list[str] = field(default_factory=list)
    #: While an attempt of the requeued job is under way: when it began.
    running_since: float | None = None
    #: These three are an index.About. They are None until the row is indexed, and a store may not give `terms` back.
    preview: str | None = None
    part: str | None = None
    terms: tuple[str, ...] | None = None
    #: A stores.outlines.Outline, and the two keys that it gives. A job that stands alone is its own workflow.
    outline: str | None = None
    workflow: str | None = None
    workflow_group: str | None = None
    #: The environment that stored it, if that has a name.
    environment: str | None = None
    #: The id of the key with which its texts are encrypted. The store sets it.
    key_id: str | None = None
    format_version: int = ROW_FORMAT

    @property
    def error_text(self) -> str:
        return f"{self.exception_type.rpartition('.')[2]} {self.exception_message}"

    @property
    def state(self) -> str:
        """Its status, or CANCELLED."""
        return (
            CANCELLED if self.status == Status.DISCARDED and ends_in_a_cancel(self.history) else self.status
        )

    def sealed(self, keyring: Keyring) -> "Row":
        part = self.part and keyring.seal(self.part, is_alike=True)
        # A row that has a key which this process lacks keeps that key's id, since some of it stays under that key.
        key_id = keyring.id if self.key_id in (None, *keyring) else self.key_id
        return replace(self.changed_texts(keyring.seal), part=part, key_id=key_id) if keyring else self

    def opened(self, keyring: Keyring) -> "Row":
        return (
            replace(self.changed_texts(keyring.open), part=self.part and keyring.open(self.part))
            if keyring
            else self
        )

    def changed_texts(self, change: Callable[[str], str]) -> "Row":
        return replace(
            self,
            exception_message=change(self.exception_message),
            traceback=change(self.traceback),
            preview=self.preview and change(self.preview),
            history=changed(self.history, PRIVATE_IN_HISTORY, change),
        )

    def described(self, about: About) -> "Row":
        row = replace(self, preview=about.preview, part=about.part, terms=about.terms)
        if self.outline:  # it never changes, whichever environment the row moves to
            return row
        if outline := Outline.load(about.outline):
            return replace(
                row, outline=about.outline, workflow=outline.workflow, workflow_group=outline.group
            )
        return replace(row, workflow=record_key(self.task_id, self.environment or ""), workflow_group="")


@dataclass(frozen=True, slots=True, kw_only=True)
class RowFilter:
    """Rows that meet every condition that is set."""

    #: Task ids or job ids.
    ids: tuple[str, ...] = ()
    #: The first characters of such ids. A row has one of these, or one of `ids`.
    prefixes: tuple[str, ...] = ()
    arguments: tuple[Wanted, ...] = ()
    part: str | None = None
    workflow: str | None = None
    workflow_group: str | None = None
    #: Only the rows of this environment, and those that have none.
    environment: str | None = None
    #: A task's name, or a glob.
    task: str | None = None
    #: Part of the error's class or message, in any letter case.
    error: str | None = None
    fingerprint: str | None = None
    statuses: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()
    #: Whole names.
    tasks: tuple[str, ...] = ()
    #: Only the rows that are encrypted, with none of these keys.
    lacking_keys: tuple[str, ...] | None = None
    failed_before: datetime | None = None
    failed_after: datetime | None = None

    def admits(self, row: Row) -> bool:
        texts = (row.exception_type.lower(), row.exception_message.lower())
        return (
            (not (self.ids or self.prefixes) or self._has_id(row.task_id) or self._has_id(row.job_id))
            and all(wanted.is_among(row.terms or ()) for wanted in self.arguments)
            and self.part in (None, row.part)
            and self.workflow in (None, row.workflow)
            and self.workflow_group in (None, row.workflow_group)
            and (self.environment is None or row.environment in (None, self.environment))
            and (self.task is None or fnmatchcase(row.task_name, self.task))
            and (self.error is None or any(self.error.lower() in text for text in texts))
            and self.fingerprint in (None, row.fingerprint)
            and (not self.statuses or row.status in self.statuses)
            and (not self.reasons or row.reason in self.reasons)
            and (not self.tasks or row.task_name in self.tasks)
            and (self.lacking_keys is None or row.key_id not in (None, *self.lacking_keys))
            and (self.failed_before is None or row.failed_at < self.failed_before)
            and (self.failed_after is None or row.failed_at >= self.failed_after)
        )

    def _has_id(self, id_: str) -> bool:
        return id_ in self.ids or id_.startswith(self.prefixes)


class Group(NamedTuple):
    """Rows that have the same cause and status and, where that is asked for, the same part."""

    fingerprint: str
    status: str
    part: str | None
    jobs: int
    first: datetime
    last: datetime


def grouped(rows: Iterable[Row], by_part: bool) -> list[Group]:
    times: defaultdict[tuple[str, str, str | None], list[datetime]] = defaultdict(list)
    for row in rows:
        times[row.fingerprint, row.status, row.part if by_part else None].append(row.failed_at)
    return [Group(*alike, len(each), min(each), max(each)) for alike, each in times.items()]


def tallied(rows: Iterable[Row]) -> list[Tally]:
    alike = Counter((row.workflow_group or "", row.task_name, row.status) for row in rows)
    return [Tally(*each, jobs) for each, jobs in alike.items()]


class FailureStore(Protocol):
    def get(self, job_id: str) -> Row | None: ...

    def message(self, job_id: str) -> bytes:
        """The message of a row that exists."""

    def save(self, row: Row, message: bytes | None = None, is_failure: bool = False) -> bool:
        """Store `row` as revision `row.revision + 1`, if the stored one is still `row.revision`.

        Revision 0 is a new row. Without `message`, the stored message stays. `is_failure` notes an incident.
        """

    def find(self, where: RowFilter) -> Iterator[Row]:
        """Newest failure first. Rows may be changed while this runs."""

    def groups(self, where: RowFilter, by_part: bool) -> list[Group]:
        """Group the rows that match. `where` must have no `task` and no `error`."""

    def failed_causes(self, environment: str | None) -> list[Group]:
        """The `groups` of all failed rows, or of those that an environment may act on.

        With very many, it may still count rows that were dealt with in the last minutes."""

    def tally(self, workflow: str) -> list[Tally]: ...

    def newest(self, where: RowFilter) -> Row | None: ...

    def unsent(self, now: float, limit: int) -> list[str]:
        """The job ids of the rows whose `send_at` has come, except those of other environments."""

    def prune(self, status: str, before: datetime, limit: int) -> int:
        """Delete up to `limit` rows that have had this status since before then, and have no message left to send."""

    def unindexed(self) -> Iterator[list[str]]:
        """The job ids of the rows that have no terms, a page at a time. A page may be empty."""

    def after_commit(self, action: Callable[[], object]) -> None:
        """Run `action` once what was saved is visible to other processes; never, if it is rolled back."""
