"""Removing what is stored of the jobs that have some arguments, such as one customer's."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

from celery import Celery

from celery_retrykit.execution.cover import cover_of
from celery_retrykit.jobs import revocations, rows, tombstones, unique_keys
from celery_retrykit.jobs.describing import may_open, values_in
from celery_retrykit.jobs.sending import notice_for
from celery_retrykit.jobs.signatures import parameters_of
from celery_retrykit.log import warn_rarely
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.messages.header import Header
from celery_retrykit.operations import activity, scrubbing
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.requeue import ONE_BY_ONE, Requeuer
from celery_retrykit.policy.decision import Reason
from celery_retrykit.policy.errors import brief
from celery_retrykit.redaction import by_name
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.failures import Row, RowFilter, Status
from celery_retrykit.stores.index import DIGITS, INCOMPLETE, Asking, Wanted, path_of, term_of, text_of
from celery_retrykit.stores.parking import Parked, ParkingStore
from celery_retrykit.stores.scrubbing import Scrub
from celery_retrykit.stores.sealing import Keyring
from celery_retrykit.task.protection import protected_tasks
from celery_retrykit.text import count_of

ERASED = "(erased)"
WHY_UNCHECKED = (
    "They were being sent, lack their key here, or are pickles with values that no worker has indexed. "
    "Try again, or call erase() in a task."
)
_LEASE = 10.0
#: An error that starts as one of the erased jobs' does is taken for a copy of it.
_QUOTED = 60


@dataclass
class Erased:
    """What an erasure has removed, or would."""

    rows: int = 0
    parked: int = 0
    #: Incidents' samples, entries of logs, and other texts that quoted those jobs.
    texts: int = 0
    #: Jobs that may match, but that could not be opened here or were being sent just then.
    unchecked: int = 0
    #: How many of the jobs each task had.
    tasks: dict[str, int] = field(default_factory=dict)

    @property
    def words(self) -> str:
        jobs = f"{count_of(self.rows, 'row')}, {count_of(self.parked, 'parked job')}"
        return f"{jobs} and {count_of(self.texts, 'other text')}"


def erase(
    arguments: Mapping[str, object] | None = None,
    /,
    *,
    by: str = "",
    dry_run: bool = False,
    app: Celery | None = None,
    **more: object,
) -> Erased:
    """Remove the data of the jobs that have all these arguments. One named like an option goes in the mapping."""
    return _Erasure(get_runtime(app), {**(arguments or {}), **more}, by, dry_run).run()


class _Erasure:
    def __init__(self, runtime: Runtime, arguments: Mapping[str, object], by: str, is_dry: bool) -> None:
        if not arguments:
            raise RequeueError("Name the jobs by an argument, as in customer_id=7.")
        for name, value in arguments.items():
            if value is None or isinstance(value, list | tuple | set | dict) or not text_of(value):
                raise RequeueError(f"{name} needs one value, and has {brief(value)}. Erase one at a time.")
        self.runtime, self.arguments, self.by, self.is_dry = runtime, arguments, by, is_dry
        self.store, self.erased = runtime.need_failures(), Erased()
        self.indexed = tuple(Asking(runtime.scope.keyring).argument(*pair) for pair in arguments.items())
        self.plain = [Asking(Keyring()).argument(*pair) for pair in arguments.items()]
        values = "|".join(re.escape(text_of(value)) for value in arguments.values())
        self.mentions = re.compile(rf"(?<![^\W_])(?:{values})(?![^\W_])", re.IGNORECASE).search
        self.task_ids, self.fingerprints, self.errors = set[str](), set[str](), set[str]()
        # No secret is in the index, so to go by one is to open every job.
        secret = [name for task in protected_tasks(runtime.app) for name in cover_of(task).policy.redact]
        is_secret = runtime.settings.redactor(secret).is_secret
        self.opens_all = any(is_secret(piece) for name in arguments for piece in name.split("."))

    def run(self) -> Erased:
        for store in self.runtime.parking:  # first, since a parked job can still give up
            for key, is_sure in dict(self._parked_candidates(store)).items():
                self._erase_parked(store, key, is_sure)
        for job_id, is_sure in dict(self._row_candidates()).items():
            self._erase_row(job_id, is_sure)
        scrub = Scrub(self._error, self._title, frozenset(self.fingerprints), self._drops, is_dry=self.is_dry)
        self.erased.texts = scrubbing.apply(self.runtime, scrub)
        if not self.is_dry:
            activity.note(
                self.runtime, self.by, "erased", self.erased.words, f"By {', '.join(self.arguments)}"
            )
        return self.erased

    def _row_candidates(self) -> Iterator[tuple[str, bool]]:
        """Each job id, and whether the index says that it matches. Those come last, and so count."""
        doubtful = RowFilter() if self.opens_all else RowFilter(arguments=(Wanted((INCOMPLETE[:DIGITS],)),))
        yield from ((row.job_id, False) for row in self.store.find(doubtful) if row.reason != Reason.ERASED)
        yield from ((job_id, False) for job_id in chain.from_iterable(self.store.unindexed()))
        yield from ((row.job_id, True) for row in self.store.find(RowFilter(arguments=self.indexed)))

    def _parked_candidates(self, store: ParkingStore) -> Iterator[tuple[str, bool]]:
        doubtful = (
            store.waiting() if self.opens_all else chain.from_iterable(store.with_term(INCOMPLETE[:DIGITS]))
        )
        yield from ((job.key, False) for job in doubtful)
        yield from ((key, False) for key in chain.from_iterable(store.unindexed(0)))
        for job in chain.from_iterable(
            page for digits in self.indexed[0].digits for page in store.with_term(digits)
        ):
            if job.about and all(wanted.is_among(job.about.terms) for wanted in self.indexed):
                yield job.key, True

    def _matches(self, named: Mapping[str, Any], more_terms: list[str]) -> bool:
        values = filter(None, values_in(named, lambda name: False, math.inf))
        terms = [*more_terms, *(term_of(text_of(value), path) for path, value in values)]
        return all(wanted.is_among(terms) for wanted in self.plain)

    def _opens_and_matches(self, message: bytes, row: Row | None = None) -> bool:
        try:
            envelope = self.runtime.codec.load(message)
            args, kwargs, _ = envelope.payload(may_open(self.runtime, envelope))
        except UnreadableMessage:
            self.erased.unchecked += 1
            return False
        task = self.runtime.task_named(envelope.task_name)
        parameters = (row and row.parameters) or (parameters_of(task) if task else [])
        edits = (pair for event in (row.history if row else ()) for pair in event.get("values", {}).items())
        earlier = [term_of(old.strip("'"), path_of([name])) for name, (old, _) in edits if old]
        return self._matches(by_name(parameters, args, kwargs), earlier)

    def _take(self, task_name: str, task_id: str) -> None:
        self.task_ids.add(task_id)
        self.erased.tasks[task_name] = self.erased.tasks.get(task_name, 0) + 1
        if not self.is_dry:
            tombstones.mark(self.runtime, task_id)
            revocations.remember(self.runtime, task_id, tombstones.KEPT_FOR)

    def _erase_parked(self, store: ParkingStore, key: str, is_sure: bool) -> None:
        if (job := store.peek(key)) is None:
            self.erased.unchecked += bool(store.keys(key))
            return
        if not (is_sure or self._opens_and_matches(job.message)):
            return
        self._take(job.task_name, job.task_id)
        self.erased.parked += 1
        if not self.is_dry and (claimed := store.claim(key, _LEASE)):
            self._end(claimed)
            store.remove([claimed])
            if self.runtime.redis_guards:
                self.runtime.redis_guards.withdraw(claimed)

    def _end(self, job: Parked) -> None:
        """As for a revoke, but its notice is never parked, since that has its data."""
        try:
            envelope = self.runtime.codec.load(job.message)
            self.errors |= {attempt.message[:_QUOTED] for attempt in envelope.header().history}
            revocations.end(self.runtime, envelope)
            self.runtime.publisher.publish(notice_for(_emptied(envelope)).envelope)
        except Exception as error:
            warn_rarely("Cannot tell the chord or the result of an erased job", error)

    def _erase_row(self, job_id: str, is_sure: bool) -> None:
        row = self.store.get(job_id)
        if row is None or not (is_sure or self._opens_and_matches(self.store.message(job_id), row)):
            return
        self._take(row.task_name, row.task_id)
        self.erased.rows += 1
        self.fingerprints.add(row.fingerprint)
        self.errors |= {
            each[:_QUOTED] for each in (row.exception_message, *(e.get("message", "") for e in row.history))
        }
        if self.is_dry:
            return
        with suppress(RequeueError, UnreadableMessage):
            unique_keys.free(self.runtime, self.runtime.codec.load(self.store.message(job_id)).header())
            if row.holds_chord:  # which takes its message
                Requeuer(self.runtime, self.by).discard(job_id, row.generation, ONE_BY_ONE)
        rows.change(self.store, job_id, self._emptied, b"")

    def _emptied(self, row: Row) -> Row:
        kept = {"task_id": ERASED if self.mentions(row.task_id) else row.task_id, "history": []}
        texts = {"exception_message": "", "traceback": "", "preview": "", "part": ""}
        row = replace(row, **kept, **texts, terms=(), linked_ids=[], reason=Reason.ERASED)  # type: ignore[arg-type]
        erased = rows.event("erased", by=self.by[:255])
        return rows.with_events(
            row, erased, status=Status.DISCARDED, send_at=None, running_since=None, holds_chord=False
        )

    def _error(self, text: str) -> str:
        # A count at its start, as in "5 of the first 5 jobs failed again: ...", is nobody's data.
        is_theirs = self.mentions(text.partition(": ")[2] or text) or any(
            each and each in text for each in self.errors
        )
        return ERASED if is_theirs else text

    def _title(self, text: str) -> str:
        """What stands in brackets, or after "for", is a task id, a key or a part."""
        return re.sub(
            r"(?<=\[)[^\[\]]*(?=\])|(?<=, for ).*",
            lambda found: ERASED if self.mentions(found[0]) else found[0],
            text,
        )

    def _drops(self, task_id: str, kwargs: Mapping[str, Any]) -> bool:
        return task_id in self.task_ids or self._matches(kwargs, [])


def _emptied(envelope: Envelope) -> Envelope:
    old = envelope.header()
    envelope = envelope.with_headers(
        Header(job=old.job, task=old.task, generation=old.generation, is_plain=old.is_plain)
    )
    return envelope.with_arguments((), {}) if envelope.is_safe_to_open else envelope
