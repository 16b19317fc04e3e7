"""Requeueing and discarding a row: the one implementation behind the admin, the commands and code."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, Self

from celery_retrykit.jobs import chords, progress, rows, turns
from celery_retrykit.log import error_line
from celery_retrykit.messages.brokers.base import Unroutable
from celery_retrykit.messages.envelope import Envelope, UnreadableMessage
from celery_retrykit.messages.header import Header
from celery_retrykit.messages.routes import route_to
from celery_retrykit.operations import activity
from celery_retrykit.operations.errors import RequeueError
from celery_retrykit.operations.requeue.editing import edited
from celery_retrykit.operations.requeue.queues import check_queue
from celery_retrykit.operations.requeue.resuming import Resuming
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.policy.decision import Reason
from celery_retrykit.runtime import Runtime
from celery_retrykit.sending.unsent_requeues import publish, send_requeued
from celery_retrykit.stores.batches import Batch
from celery_retrykit.stores.failures import CANCELLED, ROW_FORMAT, Row, Status
from celery_retrykit.task.eager import replay
from celery_retrykit.text import count_of, one_line
from celery_retrykit.waiting.cancelling import drop
from celery_retrykit.waiting.parking import parking_key_of

#: The states that a person can still act on, by naming the row. Bulk actions take only failed rows.
ONE_BY_ONE = (Status.FAILED, Status.RECOVERED, Status.REQUEUED)
REQUEUEABLE = (Status.FAILED, Status.RECOVERED, CANCELLED)
_ACTIONS = ("requeued", "discarded", CANCELLED)
_PAGE = 500
_LEASE = 10.0


class _NeverRan(RequeueError):
    """The row only says why a step has not run. It must not stop the requeue of the rows around it."""


@dataclass
class Requeuer:
    """Requeues and discards rows on behalf of one person, and counts what came of it.

    As a context manager, it leaves one entry in the log of actions.
    """

    runtime: Runtime
    by: str = ""
    #: The batch that is doing this.
    batch: Batch | None = None
    #: Where requeued jobs go, in place of their own queues.
    queue: str | None = None
    #: Identifies the form that the person has sent, so that a double click acts only once.
    form: str = ""
    #: The person has confirmed that rows of other environments are meant too. Those rows then move to this one.
    any_environment: bool = False
    resuming: Resuming = field(default_factory=Resuming)

    #: The rows that were changed, by what was done to them.
    done: Counter[str] = field(default_factory=Counter)
    #: Rows that the same form had changed already.
    repeats: int = 0
    #: The rows that were left alone, by what had become of them.
    skipped: Counter[str] = field(default_factory=Counter)
    #: By batch id, how many rows were left alone because that batch is going to send them.
    left_to: Counter[str] = field(default_factory=Counter)
    #: Discarded rows that had an attempt under way.
    under_way: int = 0
    #: Rows whose message the broker has taken.
    sent: int = 0
    #: Why sending stopped. The dispatcher sends the rest.
    trouble: str | None = None
    #: One reason for each row that went back to failed because it has no queue to go to.
    unroutable: list[str] = field(default_factory=list)
    #: The tasks and the queues of the rows that were changed, and the last of those rows.
    tasks: set[str] = field(default_factory=set)
    queues: set[str] = field(default_factory=set)
    last: Row | None = None

    def __post_init__(self) -> None:
        self.queue = check_queue(self.runtime, self.queue)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for verb, count in self.done.items():
            assert self.last
            subject, ref = f"{self.last.task_name}[{self.last.task_id}]", self.last.job_id
            if count > 1:
                subject, ref = f"{count_of(count)} of {', '.join(sorted(self.tasks))}", ""
            detail = f"To the queue {self.queue}" if self.queue else ""
            activity.note(self.runtime, self.by, verb, subject, detail, ref)

    def requeue(
        self,
        job_id: str,
        generation: int,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        allowed: Sequence[str] = (Status.FAILED,),
    ) -> bool:
        """Requeue the row if it is still at `generation`, in one of the `allowed` states."""
        store, message, edit = self.runtime.need_failures(), None, None
        if (args is not None or kwargs is not None) and (stored := store.get(job_id)):
            edit = edited(self.runtime, stored, args, kwargs)
            message = edit.message if edit else None
        before = None
        is_changed = self.queue or edit or self.resuming.changes_the_message
        if (
            is_changed
            and (seen := store.get(job_id))
            and seen.generation == generation
            and seen.state in allowed
        ):
            before, message = self._changed(message or store.message(job_id), bool(edit))

        def requeued(row: Row) -> Row:
            if row.reason == Reason.ERASED:
                raise RequeueError("Its data has been erased.")
            if row.reason == Reason.NEVER_RAN:
                raise _NeverRan("It cannot run without the results of all the members of its chord.")
            batch = {"batch": self.batch.id, "unwatched": not self.batch.rate} if self.batch else {}
            events = [self._event("requeued", queue=self.queue, progress=self.resuming.word, **batch)]
            if edit:
                row = row.described(replace(edit.about, part=edit.about.part or row.part or ""))
                events.insert(0, self._event("edited", changed=list(edit.values), values=edit.values))
            changes = {"status": Status.REQUEUED, "generation": generation + 1, "send_at": time.time()}
            return rows.with_events(
                row, *events, **changes, queue=self.queue or row.queue, running_since=None
            )

        verb = "edited and requeued" if edit else "requeued"
        is_requeued = self._act(verb, job_id, generation, allowed, requeued, message) is not None
        if is_requeued and before and self.resuming.afresh:
            store.after_commit(partial(progress.end_if_any, self.runtime, before))
        return is_requeued

    def requeue_all(self, seen: Iterable[tuple[str, int]], allowed: Sequence[str] = (Status.FAILED,)) -> int:
        """Requeue the rows with these job ids and generations, except those that a batch is going to send."""
        count, rest = 0, iter(seen)
        while page := list(islice(rest, _PAGE)):
            owners = self.runtime.batches.owners(page)
            self.left_to.update(owners.values())
            for job_id, generation in page:
                try:
                    count += job_id not in owners and self.requeue(job_id, generation, allowed=allowed)
                except _NeverRan:
                    self.skipped[whereabouts(self.runtime.need_failures().get(job_id))] += 1
        return count

    def discard(self, job_id: str, generation: int, allowed: Sequence[str] = (Status.FAILED,)) -> bool:
        was_out = was_recovered = False

        def discarded(row: Row) -> Row:
            nonlocal was_out, was_recovered
            was_recovered = row.status == Status.RECOVERED
            was_out = row.status == Status.REQUEUED and row.send_at is None
            # A worker has to end a waiting chord, since only it may open the message.
            send_at = time.time() if row.holds_chord and not was_out else None
            is_running = row.status == Status.REQUEUED and row.running_since is not None
            event = self._event("discarded", under_way=is_running, unsent=row.send_at is not None)
            running_since = row.running_since if is_running else None
            return rows.with_events(
                row, event, status=Status.DISCARDED, send_at=send_at, running_since=running_since
            )

        if row := self._act("discarded", job_id, generation, allowed, discarded):
            self.under_way += row.running_since is not None
            if not was_recovered:
                chords.note_discard(self.runtime, row)
            if row.running_since is None:  # otherwise the end of its run, or the leader, does this
                self.runtime.need_failures().after_commit(partial(self._let_go, row))
            if was_out:
                self.runtime.need_failures().after_commit(partial(self._unpark, row))
        return row is not None

    def _event(self, name: str, **details: Any) -> dict[str, Any]:
        return rows.event(name, by=one_line(self.by, 255), form=self.form, **details)

    def _act(
        self,
        verb: str,
        job_id: str,
        generation: int,
        allowed: Sequence[str],
        change: Callable[[Row], Row],
        message: bytes | None = None,
    ) -> Row | None:
        store, found = self.runtime.need_failures(), None

        def step(row: Row) -> Row | None:
            nonlocal found
            found = row
            if row.generation != generation or row.state not in allowed:
                return None
            _check_format(row)
            if not self.runtime.scope.is_foreign(row.environment):
                return change(row)
            if not self.any_environment:
                raise RequeueError(
                    f"The job belongs to the environment {row.environment!r}. Tick the box, or pass --any-environment."
                )
            return replace(change(row), environment=self.runtime.settings.ENVIRONMENT)

        if changed := rows.change(store, job_id, step, message):
            self.done[verb] += 1
            self.tasks.add(changed.task_name)
            self.queues.add(changed.queue)
            self.last = changed
            if changed.send_at is not None:
                store.after_commit(partial(self.send, job_id))
        elif found and self.has_changed(found):
            self.repeats += 1
        else:
            self.skipped[whereabouts(found)] += 1
        return changed

    def has_changed(self, row: Row) -> bool:
        """Whether this very form has been sent before, and has acted on the row."""
        own = (self.form, one_line(self.by, 255))
        return bool(self.form) and any((each.get("form"), each.get("by", "")) == own for each in row.history)

    def _let_go(self, row: Row) -> None:
        """Delete a discarded job's progress, and let the jobs behind it go on."""
        try:
            header = self.runtime.codec.load(self.runtime.need_failures().message(row.job_id)).header()
            progress.end_if_any(self.runtime, header)
            turns.leave(self.runtime, header)
        except UnreadableMessage:  # the leader needs no message for this
            pass
        except Exception as error:
            report_failure("Cannot let the jobs behind a discarded one go on; the leader will", error)

    def _unpark(self, row: Row) -> None:
        try:
            for store in self.runtime.parking:
                key = parking_key_of(row)
                if (job := store.peek(key)) and not self.runtime.codec.load(job.message).header().work:
                    for claimed in filter(None, [store.claim(key, _LEASE)]):
                        drop(self.runtime, store, claimed)
        except Exception as error:
            report_failure("Cannot remove the retry of a discarded job; a worker will stop it", error)

    def send(self, job_id: str) -> None:
        if self.trouble is None:  # one wait for a broker that is down is enough
            try:
                send_requeued(
                    self.runtime, job_id, _run_here if self.runtime.app.conf.task_always_eager else publish
                )
                self.sent += 1
            except Unroutable as error:
                self.unroutable.append(str(error))
            except Exception as error:
                self.trouble = error_line(error)
                report_failure("Cannot send a requeued job now; a dispatcher will", error)

    def _changed(self, message: bytes, is_edited: bool) -> tuple[Header, bytes]:
        """The job's header as it was, and its message with the person's queue and their word on its progress."""
        try:
            envelope = self.runtime.codec.load(message)
        except UnreadableMessage as error:
            raise RequeueError(
                f"The {'queue' if self.queue else 'job'} cannot be changed. {error}"
            ) from error
        header = envelope.header()
        if is_edited or self.resuming.changes_the_message:
            envelope = envelope.with_headers(self.resuming.applied_to(self.runtime, header, is_edited))
        route = route_to(self.queue) if self.queue else envelope.route
        return header, self.runtime.codec.dump(replace(envelope, route=route))


def whereabouts(row: Row | None) -> str:
    """What has become of a row, and by whom. Such as 'requeued by ada, and failed again'."""
    if row is None:
        return "deleted"
    last = next((event for event in reversed(row.history) if event["event"] in _ACTIONS), None)
    if last is None:
        is_a_note = (row.reason, row.status) == (Reason.NEVER_RAN, Status.FAILED)
        return "it never ran, and has no arguments to run with" if is_a_note else row.status
    since = {Status.FAILED: "failed again"}.get(Status(row.status), row.status)
    action = f"{last['event']} {activity.by_whom(last.get('by'))}"
    return action if row.state == last["event"] else f"{action}, and {since}"


def _check_format(row: Row) -> None:
    if row.format_version > ROW_FORMAT:
        raise RequeueError(
            f"The row was stored in format {row.format_version}. Upgrade retrykit to change it."
        )


def _run_here(runtime: Runtime, envelope: Envelope) -> None:
    if task := runtime.task_named(envelope.task_name):
        envelope.payload()  # refuses a pickle, which only a worker may open
        replay(runtime, task, envelope)
    else:
        publish(runtime, envelope)
