"""Requeueing an incident by itself, once there is evidence that its cause has gone.

Each part of an incident has a watch. That waits for evidence, tries one job at growing intervals meanwhile, and then
starts an ordinary batch. If the batch brakes, it goes back to waiting.
"""

import random
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from uuid import uuid4

from celery_retrykit.capture import digest
from celery_retrykit.execution.cover import cover_of
from celery_retrykit.guards.keys import key_text, key_value
from celery_retrykit.jobs import successes
from celery_retrykit.jobs.describing import label_of, may_open
from celery_retrykit.jobs.rows import EVENT_LIMIT
from celery_retrykit.jobs.signatures import signature_of
from celery_retrykit.messages.envelope import Envelope
from celery_retrykit.operations import activity
from celery_retrykit.operations.controls import breakers, overrides, pauses
from celery_retrykit.operations.requeue import batches
from celery_retrykit.operations.requeue.actions import Requeuer
from celery_retrykit.operations.requeue.cautions import keys_of_row
from celery_retrykit.outages.reporting import report_failure
from celery_retrykit.policy.decision import Reason
from celery_retrykit.policy.guards import AutoRequeueSpec
from celery_retrykit.policy.retry_policy import RetryPolicy
from celery_retrykit.runtime import Runtime
from celery_retrykit.stores.batches import UNFINISHED, BatchStatus
from celery_retrykit.stores.continuity import read_history
from celery_retrykit.stores.controls import Record
from celery_retrykit.stores.failures import Group, Row, RowFilter, Status
from celery_retrykit.task.protection import protected_tasks

#: Shown in a row's history in place of a person's name.
BY = "auto-requeue"
_REASONS = (Reason.EXHAUSTED, Reason.HELD_TOO_LONG)
_EVERY, _LONGEST_PASS = 1.0, 10.0
_FIRST_PROBE, _LONGEST_INTERVAL = 5.0, 900.0
#: The probe is chosen among this many of the newest jobs. It is the one with the fewest requeues.
_CANDIDATES = 500
_MOST_WATCHES = 1000


@dataclass(frozen=True, kw_only=True)
class Watch(Record):
    kind = "watch"
    fingerprint: str
    part: str
    task: str
    #: How many probes and batches in a row have not succeeded, and when the last of them ended.
    misses: int = 0
    missed_at: float = 0.0
    #: The job id of the probe, or the id of the batch, whose outcome is awaited.
    probe: str = ""
    batch: str = ""
    next_probe: float | None = None
    #: None of the rows that failed before this time can be requeued automatically.
    spent_until: float = 0.0
    #: Who has stopped the watch. It is "" if code did so without a name, and None if it is not stopped.
    stopped_by: str | None = None
    waits_for: str = ""

    @property
    def title(self) -> str:
        return self.task + (f"[{self.part}]" if self.part else "")

    @property
    def words(self) -> str:
        """Say what the watch is doing, or what it waits for."""
        if self.stopped_by is not None:
            return f"Stopped {activity.by_whom(self.stopped_by)}"
        if self.batch or self.probe:
            return "Requeueing" if self.batch else "Trying one job"
        return (
            f"Waiting for {self.waits_for}"
            if self.waits_for
            else "Its jobs have had all their tries, and wait for a person"
        )


def watches(runtime: Runtime) -> list[Watch]:
    return sorted(
        runtime.controls.all(Watch) if runtime.controls else (), key=lambda watch: (watch.title, watch.id)
    )


def steer(runtime: Runtime, id_: str, stop: bool, by: str) -> bool:
    """Stop a watch and its batch, or restart it. Returns False if it is gone, or is in that state already."""
    controls = runtime.need_controls()
    while (watch := controls.get(Watch, id_)) and (watch.stopped_by is None) == stop:
        if controls.save(watch.but(stopped_by=by[:255] if stop else None, misses=0, batch="")):
            if watch.batch and runtime.batches.get(watch.batch):
                batches.RequeueBatch(runtime, watch.batch).cancel(by)
            activity.note(
                runtime, by, "stopped" if stop else "restarted", f"the auto-requeue of {watch.title}", ref=id_
            )
            return True
    return False


def watch_incidents(runtime: Runtime) -> float:
    """A duty of one process among those that know the same tasks."""
    tasks = [task for task in protected_tasks(runtime.app) if cover_of(task).policy.auto_requeue]
    if not tasks:
        return 60.0
    controls, started = runtime.need_controls(), time.time()
    changes, known = overrides.in_force(runtime), {watch.id: watch for watch in controls.all(Watch)}
    for task in tasks:
        _watch_task(runtime, task.name, cover_of(task).policy_under(changes), known, started + _LONGEST_PASS)
    return max(_EVERY, 5 * (time.time() - started))


def _watch_task(
    runtime: Runtime, name: str, policy: RetryPolicy, known: dict[str, Watch], deadline: float
) -> None:
    assert policy.auto_requeue
    since = datetime.fromtimestamp(time.time() - policy.auto_requeue.within, UTC)
    where = RowFilter(
        tasks=(name,),
        statuses=(Status.FAILED, Status.REQUEUED),
        reasons=_REASONS,
        environment=runtime.scope.environment,
        failed_after=since,
    )
    found = [group for group in runtime.need_failures().groups(where, True) if group.part is not None]
    ids = {group: digest(group.fingerprint, group.part or "") for group in found}
    failed = {ids[group]: group for group in found if group.status == Status.FAILED}
    for id_ in {id_ for id_, watch in known.items() if watch.task == name} - set(ids.values()):
        runtime.need_controls().delete(known[id_])
    spent = {
        id_
        for id_, watch in known.items()
        if id_ in failed and failed[id_].last.timestamp() <= watch.spent_until
    }
    chosen = sorted(failed.items(), key=lambda item: (item[0] in spent, -item[1].jobs))[:_MOST_WATCHES]
    if chosen and (history := read_history(runtime.need_controls())):  # the rows of a copy are left alone
        where = replace(where, failed_after=max(since, datetime.fromtimestamp(history.held_before, UTC)))
    for id_, group in random.sample(chosen, len(chosen)):
        watch = known.get(id_) or Watch(
            id=id_, fingerprint=group.fingerprint, part=group.part or "", task=name
        )
        own = replace(where, statuses=(Status.FAILED,), fingerprint=group.fingerprint, part=group.part)
        try:
            if time.time() < deadline:
                _Step(runtime, policy, policy.auto_requeue, watch, group, own).take()
        except Exception as error:  # one incident must not stop the others
            report_failure(
                "Cannot check whether an incident can be requeued by itself; it is tried again",
                error,
            )


@dataclass
class _Step:
    runtime: Runtime
    policy: RetryPolicy
    spec: AutoRequeueSpec
    watch: Watch
    group: Group
    where: RowFilter

    def take(self) -> None:
        if (
            self.watch.stopped_by is not None
            or self._is_busy()
            or self.group.last.timestamp() <= self.watch.spent_until
        ):
            return
        store, now = self.runtime.need_failures(), time.time()
        if (example := store.newest(self.where)) is None:
            return
        envelope = self.runtime.codec.load(store.message(example.job_id))
        closed_at, obstacle = self._breaker(envelope)
        for pause in pauses.pauses(self.runtime):
            if (
                pause.is_on
                and pause.names(self.watch.task)
                and pause.covers(partial(keys_of_row, self.runtime, example))
            ):
                obstacle = f"the pause of {self.runtime.settings.redactor().text(pause.title)} to end"
        if obstacle:
            self._save(waits_for=obstacle, next_probe=None)
            return
        rest_until = self.watch.missed_at + self._interval if self.watch.misses else 0
        good_at = max(
            closed_at, successes.last_success(self.runtime, self.watch.task, label_of(self.runtime, envelope))
        )
        has_passed = good_at > max(self.group.last.timestamp(), self.watch.missed_at)
        next_probe = (self.watch.missed_at or self.group.first.timestamp()) + self._interval
        if has_passed and now >= rest_until:
            self._start_batch()
        elif now >= next_probe and now >= self.group.last.timestamp() + _FIRST_PROBE:
            self._probe()
        else:
            closing = ", or its breaker to close" if self.policy.breaker else ""
            next_probe = max(next_probe, self.group.last.timestamp() + _FIRST_PROBE)
            self._save(waits_for=f"a job of {self.watch.title} to succeed{closing}", next_probe=next_probe)

    @property
    def _interval(self) -> float:
        return min(_FIRST_PROBE * 2.0 ** min(self.watch.misses, 20), _LONGEST_INTERVAL)

    def _save(self, **changes: object) -> bool:
        """False if a person has stopped the watch meanwhile."""
        if (new := self.watch.but(**changes)) == self.watch and new.revision:
            return True
        saved = self.runtime.need_controls().save(new)
        self.watch = saved or self.watch
        return saved is not None

    def _is_busy(self) -> bool:
        """Whether the probe or the batch is still running. If it has ended, its outcome is saved."""
        runtime, watch, has_missed = self.runtime, self.watch, False
        if watch.probe and (row := runtime.need_failures().get(watch.probe)):
            if row.status == Status.REQUEUED:
                return True
            has_missed = row.status != Status.RESOLVED
        if watch.batch and (batch := runtime.batches.get(watch.batch)):
            last = activity.latest(runtime, batch.id, 1)
            by_hand = next(
                (each.by for each in last if each.verb in ("paused", "cancelled") and each.by != BY), None
            )
            if batch.status == BatchStatus.CANCELLED and by_hand is not None:
                self._save(stopped_by=by_hand, batch="")
                return True
            if batch.status == BatchStatus.PAUSED and by_hand is None:
                batches.RequeueBatch(runtime, batch.id).cancel(BY)
            elif batch.status in UNFINISHED:
                return True
            has_missed = batch.status != BatchStatus.DONE or not batch.heard.ok
        if not (watch.probe or watch.batch):
            return False
        misses = {"misses": watch.misses + 1, "missed_at": time.time()} if has_missed else {"misses": 0}
        return not self._save(probe="", batch="", **misses)

    def _breaker(self, envelope: Envelope) -> tuple[float, str | None]:
        """When the job's breaker last closed and, if a person has forced it open, a text that says so."""
        if (spec := self.policy.breaker) is None:
            return 0, None
        with suppress(Exception):
            args, kwargs, _ = envelope.payload(may_open(self.runtime, envelope))
            key = key_text(
                key_value(spec.key, signature_of(self.runtime.task_named(self.watch.task)), args, kwargs)
            )
            if status := breakers.with_id(
                self.runtime, breakers.id_of(self.runtime, spec.name or self.watch.task, key)
            ):
                closed_at = status.since.timestamp() if status.state == "closed" and status.since else 0
                return closed_at, "someone to close its breaker" if status.forced else None
        return 0, None

    def _eligible(self) -> Iterator[Row]:
        rows = self.runtime.need_failures().find(self.where)
        return (row for row in rows if _tries(row) < self.spec.times and _is_untouched(row))

    def _spent(self) -> None:
        self._save(spent_until=self.group.last.timestamp(), waits_for="", next_probe=None, batch="")

    def _start_batch(self) -> None:
        if not (rows := [(row.job_id, row.generation, row.exception_type) for row in self._eligible()]):
            return self._spent()
        if self._save(batch=(batch_id := uuid4().hex[:12]), next_probe=None):
            title = batches.title_for([(self.watch.task, rows[0][2], self.watch.part)])
            members = [(job_id, generation) for job_id, generation, _ in reversed(rows)]
            if not batches.start(self.runtime, members, self.spec.rate, BY, title, None, batch_id)[1]:
                self._save(batch="", misses=self.watch.misses + 1, missed_at=time.time(), waits_for=_ANOTHER)
        return None

    def _probe(self) -> None:
        if not (rows := list(islice(self._eligible(), _CANDIDATES))):
            return self._spent()
        owners = self.runtime.batches.owners([(row.job_id, row.generation) for row in rows])
        if (
            row := min(
                (each for each in reversed(rows) if each.job_id not in owners), key=_tries, default=None
            )
        ) is None:
            self._save(misses=self.watch.misses + 1, missed_at=time.time(), waits_for=_ANOTHER)
        elif self._save(probe=row.job_id, next_probe=None):
            with Requeuer(self.runtime, BY) as requeuer:
                requeuer.requeue(row.job_id, row.generation)
        return None


_ANOTHER = "another requeue, which has its jobs"


def _tries(row: Row) -> int:
    if len(row.history) >= EVENT_LIMIT:  # some have been dropped
        return row.generation
    return sum(event["event"] == "requeued" and event.get("by") == BY for event in row.history)


def _is_untouched(row: Row) -> bool:
    """Whether the row is failed because its job gave up, and not because a requeue was revoked or had no queue."""
    ends = (event["event"] for event in reversed(row.history) if event["event"] in ("gave_up", "requeued"))
    return next(ends, None) == "gave_up"
