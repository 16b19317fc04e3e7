"""Removing what is stored of the jobs that have some arguments, such as one customer's."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from celery import Celery

from celery_retrykit.execution.cover import cover_of
from celery_retrykit.jobs import rows, tombstones, unique_keys
from celery_retrykit.jobs.describing import may_open, values_in
from celery_retrykit.jobs.sending import drop, notice_for, send
from celery_retrykit.jobs.signatures import parameters_of
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.operations import activity, scrubbing
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.policy.decision import Reason
from celery_retrykit.policy.errors import brief
from celery_retrykit.redaction import by_name
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.stores.failures import Row, RowFilter, Status
from celery_retrykit.stores.index import DIGITS, INCOMPLETE, Asking, Wanted, path_of, term_of, text_of
from celery_retrykit.stores.parking import Parked, ParkingStore
from celery_retrykit.stores.scrubbing import Scrub
from celery_retrykit.stores.sealing import Keyring, changed
from celery_retrykit.task.protection import protected_tasks
from celery_retrykit.text import count_of

ERASED = "(erased)"
_WHY_UNCHECKED = (
    "They were being sent, lack their key here, or are pickles with values that no worker has indexed. "
    "Try again, or call erase() in a task."
)
_LEASE = 10.0
_SAMPLE = 200
#: An error that starts as one of the erased jobs' does is taken for a copy of it.
_QUOTED = 60
#: A shorter value in what a person wrote, such as the 7 of a limit, is probably something else.
_DISTINCT = 5


@dataclass
class Erased:
    """What an erasure has removed, or would."""

    rows: int = 0
    parked: int = 0
    #: Incidents' samples, entries of logs, and other texts that quoted those jobs.
    texts: int = 0
    #: Jobs that may match, but that could not be opened here or were being sent just then.
    unchecked: int = 0
    #: Jobs that match, but were left because another environment stored them.
    foreign: int = 0
    #: How many of the jobs each task had.
    tasks: dict[str, int] = field(default_factory=dict)

    @property
    def left(self) -> str:
        """What was not erased, and why. Empty if all was."""
        unchecked = f"{count_of(self.unchecked)} could not be checked. {_WHY_UNCHECKED} " * bool(
            self.unchecked
        )
        foreign = f"Left {count_of(self.foreign)} of another environment, which `erase --any-environment` takes too."
        return (unchecked + foreign * bool(self.foreign)).strip()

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
    any_environment: bool = False,
    app: Celery | None = None,
    **more: object,
) -> Erased:
    """Remove the data of the jobs that have all these arguments. One named like an option goes in the mapping."""
    return _Erasure(get_runtime(app), {**(arguments or {}), **more}, by, dry_run, any_environment).run()


class _Erasure:
    def __init__(
        self, runtime: Runtime, arguments: Mapping[str, object], by: str, is_dry: bool, any_environment: bool
    ) -> None:
        if not arguments:
            raise RequeueError("Name the jobs by an argument, as in customer_id=7.")
        for name, value in arguments.items():
            if value is None or isinstance(value, list | tuple | set | dict) or not text_of(value):
                raise RequeueError(f"{name} needs one value, and has {brief(value)}. Erase one at a time.")
        self.runtime, self.arguments, self.by, self.is_dry = runtime, arguments, by, is_dry
        self.store, self.erased, self.any_environment = runtime.need_failures(), Erased(), any_environment
        self.indexed = tuple(Asking(runtime.scope.keyring).argument(*pair) for pair in arguments.items())
        self.plain = [Asking(Keyring()).argument(*pair) for pair in arguments.items()]
        values = "|".join(re.escape(text_of(value)) for value in arguments.values())
        self.values = re.compile(rf"(?<![^\W_])(?:{values})(?![^\W_])", re.IGNORECASE)
        self.mentions = self.values.search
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
        scrub = Scrub(
            self._error,
            self._title,
            self._remark,
            frozenset(self.fingerprints),
            self._drops,
            is_dry=self.is_dry,
        )
        self.erased.texts += scrubbing.apply(self.runtime, scrub)
        if not self.is_dry:
            activity.note(
                self.runtime, self.by, "erased", self.erased.words, f"By {', '.join(self.arguments)}"
            )
        return self.erased

    def _row_candidates(self) -> Iterator[tuple[str, bool]]:
        """Each job id, and whether the index says that it matches. Those come last, and so count."""
        doubtful = RowFilter() if self.opens_all else RowFilter(arguments=(Wanted((INCOMPLETE[:DIGITS],)),))
        for where in (doubtful, RowFilter(lacking_keys=tuple(self.runtime.scope.keyring))):
            yield from ((row.job_id, False) for row in self.store.find(where) if row.reason != Reason.ERASED)
        yield from ((job_id, False) for job_id in chain.from_iterable(self.store.unindexed()))
        yield from ((row.job_id, True) for row in self.store.find(RowFilter(arguments=self.indexed)))

    def _parked_candidates(self, store: ParkingStore) -> Iterator[tuple[str, bool]]:
        doubtful = (
            store.waiting()
            if self.opens_all or self._lacks_a_key(store)
            else chain.from_iterable(store.with_term(INCOMPLETE[:DIGITS]))
        )
        yield from ((job.key, False) for job in doubtful)
        yield from ((key, False) for key in chain.from_iterable(store.unindexed(0)))
        for job in chain.from_iterable(
            page for digits in self.indexed[0].digits for page in store.with_term(digits)
        ):
            if job.about and all(wanted.is_among(job.about.terms) for wanted in self.indexed):
                yield job.key, True

    def _lacks_a_key(self, store: ParkingStore) -> bool:
        """Its index is of no use then. Goes by the soonest jobs."""
        jobs = (store.peek(job.key) for job in islice(store.waiting(), _SAMPLE))
        return any(job and self._envelope(job.message) is None for job in jobs)

    def _matches(self, named: Mapping[str, Any], more_terms: Sequence[str] = ()) -> bool:
        values = filter(None, values_in(named, lambda name: False, math.inf))
        terms = [*more_terms, *(term_of(text_of(value), path) for path, value in values)]
        return all(wanted.is_among(terms) for wanted in self.plain)

    def _named(self, message: bytes, parameters: Sequence[str] = ()) -> Mapping[str, Any]:
        """Empty if the message cannot be opened here."""
        try:
            envelope = self.runtime.codec.load(message)
            args, kwargs, _ = envelope.payload(may_open(self.runtime, envelope))
        except UnreadableMessage:
            self.erased.unchecked += 1
            return {}
        task = self.runtime.task_named(envelope.task_name)
        return by_name(parameters or (parameters_of(task) if task else []), args, kwargs)

    def _envelope(self, message: bytes) -> Envelope | None:
        with suppress(UnreadableMessage):
            return self.runtime.codec.load(message)
        return None

    def _take(self, job: Row | Parked, job_id: str, envelope: Envelope | None) -> bool:
        """Count it, and say whether to erase it now."""
        if self.runtime.scope.is_foreign(job.environment) and not self.any_environment:
            self.erased.foreign += 1
            return False
        self.task_ids.add(job.task_id)
        self.erased.tasks[job.task_name] = self.erased.tasks.get(job.task_name, 0) + 1
        if isinstance(job, Row):
            self.erased.rows += 1
            self.fingerprints.add(job.fingerprint)
            errors = [job.exception_message, *(event.get("message", "") for event in job.history)]
        else:
            self.erased.parked += 1
            errors = [attempt.message for attempt in envelope.header().history] if envelope else []
        self.errors |= {error[:_QUOTED] for error in errors}
        if not self.is_dry:
            tombstones.mark(self.runtime, job_id, envelope)
        return not self.is_dry

    def _erase_parked(self, store: ParkingStore, key: str, is_sure: bool) -> None:
        if (job := store.peek(key)) is None:
            self.erased.unchecked += bool(store.keys(key))
            return
        is_theirs = is_sure or self._matches(self._named(job.message))
        if is_theirs and self._take(job, key.split(".")[1], self._envelope(job.message)):
            if (claimed := store.claim(key, _LEASE)) and self.runtime.scope.is_foreign(job.environment):
                store.remove([claimed])  # its result and its chord are elsewhere
            elif claimed:
                drop(self.runtime, store, claimed, is_erased=True)

    def _erase_row(self, job_id: str, is_sure: bool) -> None:
        if (row := self.store.get(job_id)) is None:
            return
        message = self.store.message(job_id)
        if not (is_sure or self._matches(named := self._named(message, row.parameters or ()))):
            edits = (pair for event in row.history for pair in event.get("values", {}).items())
            if self._matches(
                named, [term_of(old.strip("'"), path_of([name])) for name, (old, _) in edits if old]
            ):
                self._erase_past(row)
            return
        if not self._take(row, job_id, envelope := self._envelope(message)):
            return
        if envelope and not self.runtime.scope.is_foreign(row.environment):
            unique_keys.free(self.runtime, envelope.header())
            if row.holds_chord and (row.status == Status.FAILED or row.send_at):
                send(self.runtime, notice_for(tombstones.emptied(envelope)))
        rows.change(self.store, job_id, self._emptied, b"")

    def _erase_past(self, row: Row) -> None:
        """It was edited, and is someone else's job now."""

        def without(row: Row) -> Row:
            kept = [
                {name: value for name, value in event.items() if name != "values"} for event in row.history
            ]
            errors = {name: self._error(getattr(row, name)) for name in ("exception_message", "traceback")}
            return replace(row, history=changed(kept, frozenset({"message"}), self._error), **errors)  # type: ignore[arg-type]

        self.erased.texts += 1
        if not self.is_dry:
            rows.change(self.store, row.job_id, without)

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

    def _remark(self, text: str) -> str:
        return self.values.sub(lambda found: ERASED if len(found[0]) >= _DISTINCT else found[0], text)

    def _drops(self, task_id: str, kwargs: Mapping[str, Any]) -> bool:
        return task_id in self.task_ids or self._matches(kwargs)
