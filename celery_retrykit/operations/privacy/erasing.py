"""Removing what is stored of the jobs that have some arguments, such as one customer's."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from celery import Celery

from celery_retrykit.execution.cover import cover_of
from celery_retrykit.jobs import chords, progress, revocations, rows, tombstones, turns, unique_keys
from celery_retrykit.jobs.describing import may_open, values_in
from celery_retrykit.jobs.signatures import parameters_of
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.operations import activity, cancelling
from celery_retrykit.operations.controls import pauses
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.privacy import scrubbing, tracked
from celery_retrykit.operations.privacy.erased import Erased
from celery_retrykit.operations.privacy.traces import ERASED, Traces, errors_of, former_values, whole_words
from celery_retrykit.policy.decision import Reason
from celery_retrykit.policy.errors import brief
from celery_retrykit.redaction import by_name
from celery_retrykit.runtime import Runtime, get_runtime
from celery_retrykit.sending.message import OutgoingMessage
from celery_retrykit.sending.submit import submit
from celery_retrykit.stores.failures import Row, RowFilter, Status
from celery_retrykit.stores.index import DIGITS, INCOMPLETE, Asking, Wanted, path_of, term_of, text_of
from celery_retrykit.stores.parking import Parked, ParkingStore
from celery_retrykit.stores.scrubbing import Scrub
from celery_retrykit.stores.sealing import Keyring, changed
from celery_retrykit.stores.tracked import PARKED, record_key
from celery_retrykit.stores.tracked_search import Summary
from celery_retrykit.stores.waits import WaitKind
from celery_retrykit.task.protection import protected_tasks
from celery_retrykit.text import one_line
from celery_retrykit.waiting.cancelling import drop, revoked_notice

_LEASE = 10.0
_SAMPLE = 200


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
        self.traces = Traces(runtime, arguments)
        self.mentions = whole_words(self.traces.asked.values()).search
        #: The keys that the records of the rows and parked jobs which were found would have.
        self.record_keys: set[str] = set()
        #: What is left to do for each job that was found.
        self.steps: list[Callable[[], object]] = []
        # Secrets are not in the index, so an erasure by a secret argument has to open every job.
        secret = [name for task in protected_tasks(runtime.app) for name in cover_of(task).policy.redact]
        self.redactor = runtime.settings.redactor(secret).learn(arguments)
        is_secret = self.redactor.is_secret
        self.opens_all = any(is_secret(piece) for name in arguments for piece in name.split("."))

    def run(self) -> Erased:
        # No hash of a secret is stored, even for a few minutes.
        tracked.await_buffered_writes(self.runtime, () if self.opens_all else self.indexed, self.is_dry)
        for store in self.runtime.parking:  # first, since a parked job can still give up
            for key, is_sure in dict(self._parked_candidates(store)).items():
                self._find_parked(store, key, is_sure)
        for job_id, is_sure in dict(self._row_candidates()).items():
            self._find_row(job_id, is_sure)
        self._find_records()
        named = (each for each in pauses.pauses(self.runtime) if each.is_on and self.traces.is_named_by(each))
        self.erased.pauses = [self.redactor.text(each.title) for each in named]
        # Texts that quote the jobs are erased first. After an interruption, the next try needs the jobs to find them.
        self._scrub()
        if self.is_dry:
            return replace(
                self.erased, quotes=[one_line(self.redactor.text(q), 600) for q in self.erased.quotes]
            )
        for step in self.steps:
            step()
        self._scrub()  # for what a dispatcher has copied meanwhile
        activity.note(self.runtime, self.by, "erased", self.erased.words, f"By {', '.join(self.arguments)}")
        return replace(self.erased, quotes=[])

    def _scrub(self) -> None:
        traces = self.traces
        scrub = Scrub(
            error=traces.error,
            title=traces.title,
            breaker_key=traces.breaker_key,
            remark=traces.remark,
            fingerprints=traces.causes(),
            drops=lambda task_id, kwargs: task_id in traces.task_ids or self._matches(kwargs),
            is_dry=self.is_dry,
        )
        scrubbing.apply(self.runtime, scrub)
        self._add_texts(scrub.found)

    def _add_texts(self, quotes: list[str]) -> None:
        self.erased.texts += len(quotes)
        self.erased.quotes += quotes

    def _row_candidates(self) -> Iterator[tuple[str, bool]]:
        """Yield the id of each job that may match, and whether the index says that it does.

        A job can come twice. The sure matches come last, so that they replace the unsure ones.
        """
        unsure = RowFilter() if self.opens_all else RowFilter(arguments=(Wanted((INCOMPLETE[:DIGITS],)),))
        for where in (unsure, RowFilter(lacking_keys=tuple(self.runtime.scope.keyring))):
            yield from ((row.job_id, False) for row in self.store.find(where) if row.reason != Reason.ERASED)
        yield from ((job_id, False) for job_id in chain.from_iterable(self.store.unindexed()))
        yield from ((row.job_id, True) for row in self.store.find(RowFilter(arguments=self.indexed)))

    def _parked_candidates(self, store: ParkingStore) -> Iterator[tuple[str, bool]]:
        unsure = (
            store.waiting()
            if self.opens_all or self._lacks_a_key(store)
            else chain.from_iterable(store.with_term(INCOMPLETE[:DIGITS]))
        )
        yield from ((job.key, False) for job in unsure)
        yield from ((key, False) for key in chain.from_iterable(store.unindexed(0)))
        for job in chain.from_iterable(
            page for digits in self.indexed[0].digits for page in store.with_term(digits)
        ):
            if job.about and all(wanted.is_among(job.about.terms) for wanted in self.indexed):
                yield job.key, True

    def _lacks_a_key(self, store: ParkingStore) -> bool:
        """Whether one of the soonest jobs is encrypted with a key that is not here. The index is then of no use."""
        jobs = (store.peek(job.key) for job in islice(store.waiting(), _SAMPLE))
        return any(job and self._envelope(job.message) is None for job in jobs)

    def _matches(self, named: Mapping[str, Any], more_terms: Sequence[str] = ()) -> bool:
        values = filter(None, values_in(named, lambda name: False, math.inf))
        terms = [*more_terms, *(term_of(text_of(value), path) for path, value in values)]
        return all(wanted.is_among(terms) for wanted in self.plain)

    def _named(self, message: bytes, parameters: Sequence[str] = ()) -> Mapping[str, Any]:
        """The job's arguments by name. They are empty if this process cannot open the message."""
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

    def _take(self, job: Row | Parked | Summary, job_id: str, envelope: Envelope | None) -> bool:
        """Count the job, and mark it as erased.

        Returns False if it belongs to another environment and is left alone.
        """
        self.record_keys.add(record_key(job.task_id, job.environment or ""))
        if self._is_left_alone(job):
            self.erased.foreign += 1
            return False
        self.traces.add(job, job_id, envelope)
        self.erased.tasks[job.task_name] = self.erased.tasks.get(job.task_name, 0) + 1
        if not self.is_dry and (envelope or not isinstance(job, Summary)):
            tombstones.mark(self.runtime, job_id, envelope)
        if envelope:
            self.steps.append(partial(progress.end, self.runtime, envelope.header()))
        return True

    def _is_left_alone(self, job: Row | Parked | Summary) -> bool:
        return self.runtime.scope.is_foreign(job.environment) and not self.any_environment

    def _find_records(self) -> None:
        if not self.runtime.database:
            return
        store, counted = self.runtime.database.tracked_search, set(self.record_keys)
        found = chain(
            tracked.candidates(self.runtime, self.indexed, self.opens_all),
            chain.from_iterable(store.look_up([key]) for key in counted),
        )
        for job in {each.key: each for each in found}.values():
            message = b"" if job.state.has_ended else store.message(job.key)
            envelope, terms = (
                self._envelope(message) if message else None,
                job.about.terms if job.about else (),
            )
            is_indexed = all(wanted.is_among(terms) for wanted in self.indexed)
            if message and envelope and (envelope.is_safe_to_open or not is_indexed):
                is_theirs = self._matches(self._named(message))
            else:
                is_theirs = is_indexed or job.key in counted
                self.erased.unchecked += bool(message and not is_theirs)
            if not is_theirs:
                # It was edited, and is someone else's job now.
                if is_indexed and not self._is_left_alone(job):
                    self.steps.append(partial(store.rewrite, replace(job, about=None)))
                continue
            if job.key not in counted:
                self.erased.tracked += self._take(
                    job, envelope.header().job if envelope else job.key, envelope
                )
            if not self._is_left_alone(job):
                self.steps.append(partial(self._erase_record, job, envelope))

    def _erase_record(self, job: Summary, envelope: Envelope | None) -> None:
        """A job that is running goes on to the end of its attempt. It gets no retry, and no row."""
        assert self.runtime.database
        if not job.state.has_ended:
            is_own = job.environment == self.runtime.scope.environment
            cancelling.forbid(self.runtime, job, tells_the_workers=is_own and job.state not in PARKED)
            if envelope and is_own and job.state not in PARKED:
                revocations.end(self.runtime, envelope)
        self.runtime.database.tracked_search.erase([job.key])

    def _find_parked(self, store: ParkingStore, key: str, is_sure: bool) -> None:
        if (job := store.peek(key)) is None:
            self.erased.unchecked += bool(store.keys(key))
            return
        is_theirs = is_sure or self._matches(self._named(job.message))
        if is_theirs and self._take(job, key.split(".")[1], self._envelope(job.message)):
            self.erased.parked += 1
            self.steps.append(partial(self._erase_parked, store, key))

    def _erase_parked(self, store: ParkingStore, key: str) -> None:
        if (job := store.claim(key, _LEASE)) and self.runtime.scope.is_foreign(job.environment):
            store.remove([job])  # its result and its chord are elsewhere
        elif job:
            drop(self.runtime, store, job, is_erased=True)
        else:  # it has come due meanwhile
            self.erased.unchecked += 1

    def _find_row(self, job_id: str, is_sure: bool) -> None:
        if (row := self.store.get(job_id)) is None:
            return
        message = self.store.message(job_id)
        if is_sure or self._matches(named := self._named(message, row.parameters or ())):
            if self._take(row, job_id, self._envelope(message)):
                self.erased.rows += 1
                self.steps.append(partial(self._erase_row, job_id))
        elif self._matches(named, [term_of(old, path_of([name])) for name, old in former_values(row)]):
            # It was edited, and is someone else's job now.
            self.traces.job_ids.add(job_id)
            self.traces.add_errors(row.task_name, filter(self.mentions, errors_of(row)))
            self._add_texts([f"Failed jobs: what {row.task_name}[{row.task_id}] had before it was edited"])
            self.steps.append(partial(rows.change, self.store, job_id, self._without_its_past))

    def _erase_row(self, job_id: str) -> None:
        if (row := self.store.get(job_id)) is None:
            return
        envelope = self._envelope(self.store.message(job_id))
        if envelope and not self.runtime.scope.is_foreign(row.environment):
            unique_keys.free(self.runtime, envelope.header())
            turns.leave(self.runtime, envelope.header())
            if row.status in (Status.FAILED, Status.REQUEUED):
                chords.note_discard(self.runtime, row, "erased")
            if row.holds_chord and (row.status == Status.FAILED or row.send_at):
                submit(
                    self.runtime,
                    OutgoingMessage(revoked_notice(tombstones.emptied(envelope)), 0, WaitKind.CANCELLED),
                )
        rows.change(self.store, job_id, self._emptied, b"")

    def _without_its_past(self, row: Row) -> Row:
        def error(text: str) -> str:
            return ERASED if self.mentions(text) else text

        kept = [{name: value for name, value in event.items() if name != "values"} for event in row.history]
        history = changed(kept, frozenset({"message"}), error)
        return replace(
            row,
            history=history,
            exception_message=error(row.exception_message),
            traceback=error(row.traceback),
        )

    def _emptied(self, row: Row) -> Row:
        kept = {"task_id": ERASED if self.traces.has_telling_id(row) else row.task_id, "history": []}
        texts = {"exception_message": "", "traceback": "", "preview": "", "part": ""}
        row = replace(row, **kept, **texts, terms=(), linked_ids=[], reason=Reason.ERASED)  # type: ignore[arg-type]
        erased = rows.event("erased", by=self.by[:255])
        return rows.with_events(
            row, erased, status=Status.DISCARDED, send_at=None, running_since=None, holds_chord=False
        )
