"""Finding the queued jobs that are no longer in their queues.

Time alone proves nothing, since a queue can be a day long. The evidence is that the queue has been seen empty, or that
a later message of the same priority has come out of it. A job is missing if there is such evidence twice, and if each
time every reader of the queue has since reported all that it had received, and none had the job.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from celery_retrykit.messages.brokers.base import QueueState
from celery_retrykit.runtime import Database, Runtime
from celery_retrykit.stores.tracked import Record, record_key
from celery_retrykit.tracking.heartbeat import DEAD_THOUGH_CONNECTED_AFTER
from celery_retrykit.tracking.remote_control import held_among
from celery_retrykit.tracking.roster import Roster
from celery_retrykit.waiting.cancelling import parked_keys

#: A job counts as being in its queue only this long after its send.
_SETTLES_IN = 2.0
#: A later message says nothing of those that were sent this shortly before it, since some are published twice.
_ORDER_MARGIN = 15.0
_MOST_PROBES = 100
_BATCH = 500
#: RabbitMQ has closed a dead connection after so many times `broker_heartbeat`.
_HEARTBEATS = 3


class Evidence(NamedTuple):
    """No job that was queued before this moment, with this priority or with any, is still in the queue."""

    moment: float
    priority: int | None


@dataclass
class _Suspicion:
    evidence: Evidence
    #: When the latest evidence was found.
    found_at: float
    #: Set with the second evidence: what the workers must have read.
    check_before: int = 0


class QueueWatch:
    def __init__(self, runtime: Runtime, database: Database, roster: Roster) -> None:
        self.runtime, self.store, self.roster = runtime, database.tracked, roster
        self._suspicions: dict[str, _Suspicion] = {}
        #: By queue: some of its queued jobs, oldest first, whose arrival at a worker would be evidence.
        self._probes: defaultdict[str, list[Record]] = defaultdict(list)
        self._empty_since: dict[str, float] = {}
        #: By queue: how many of its readers are no worker that is known, and since when.
        self._unknown_readers: dict[str, tuple[int, float]] = {}

    def start_over(self, queues: list[str]) -> None:
        """A reader of these has gone, and what it held may be back behind any later message."""
        for queue in queues:
            self._suspicions.pop(queue, None)
            self._probes.pop(queue, None)

    def look(self) -> bool:
        """Mark what is missing. Returns whether there may be more to mark at once."""
        queues = self.store.queues()
        for known in (self._suspicions, self._probes, self._empty_since, self._unknown_readers):
            for queue in known.keys() - queues:
                del known[queue]
        has_more = [self._look_at(queue) for queue in queues]
        return any(has_more)

    def _look_at(self, queue: str) -> bool:
        suspicion = self._suspicions.get(queue)
        if suspicion and not self._suspects(queue, suspicion.evidence, 1):
            del self._suspicions[queue]
        elif suspicion is None:
            if evidence := self._evidence(queue):
                self._suspicions[queue] = _Suspicion(evidence, self.store.now())
        elif not self.roster.has_heard(suspicion.found_at, queue, suspicion.check_before):
            pass
        elif suspicion.check_before:
            return self._mark(queue, suspicion.evidence)
        elif self._evidence(queue, after=suspicion):
            suspicion.found_at, suspicion.check_before = self.store.now(), self.roster.ask_to_check()
        return False

    def _evidence(self, queue: str, after: _Suspicion | None = None) -> Evidence | None:
        """Against at least one job. With `after`, it is newer than that and covers the same jobs."""
        if not self._suspects(queue, Evidence(self.roster.now - _SETTLES_IN, None), 1):
            self._unknown_readers.pop(queue, None)
            return None
        state = self.runtime.publisher.look_at(queue)
        if self._may_have_a_dead_reader(queue, state):
            self.start_over([queue])
            return None
        found = self._later_arrivals(queue) + self._emptiness(queue, state)
        if after:
            priorities = (None, after.evidence.priority)
            found = [
                each for each in found if each.priority in priorities and each.moment > after.evidence.moment
            ]
        for evidence in sorted(found, key=lambda each: each.priority is not None):
            if self._suspects(queue, evidence, 1):
                # A message can pass from a dead worker back to its queue between the two looks, so each is repeated.
                self._postpone(self.runtime.publisher.unacknowledged_ids())
                if evidence.priority is None and not self._emptiness(
                    queue, self.runtime.publisher.look_at(queue)
                ):
                    return None
                self._postpone(self.runtime.publisher.unacknowledged_ids())
                return evidence
        return None

    def _may_have_a_dead_reader(self, queue: str, state: QueueState | None) -> bool:
        """The broker can keep a connection, and its messages, after the worker has left it or has died."""
        readers = (state and state.readers) or 0
        unknown = readers - sum(queue in each.queues for each in self.roster.live)
        if unknown <= 0 or (unknown := unknown - len(self.roster.other_readers(queue))) <= 0:
            self._unknown_readers.pop(queue, None)
            return False
        if self._unknown_readers.get(queue, (0, 0.0))[0] != unknown:
            self._unknown_readers[queue] = unknown, self.roster.now
        patience = _HEARTBEATS * (self.runtime.app.conf.broker_heartbeat or 0) or DEAD_THOUGH_CONNECTED_AFTER
        return self.roster.now - self._unknown_readers[queue][1] < patience

    def _emptiness(self, queue: str, state: QueueState | None) -> list[Evidence]:
        now, lag = self.roster.now, self.runtime.broker.length_lags
        if state is None or state.length or state.hidden:
            self._empty_since.pop(queue, None)
            return []
        is_settled = now - self._empty_since.setdefault(queue, now) >= lag
        return [Evidence(now - lag - _SETTLES_IN, None)] if is_settled else []

    def _later_arrivals(self, queue: str) -> list[Evidence]:
        if not self.runtime.broker.keeps_order:
            return []
        probes = self._probes[queue]
        records = {record.key: record for record in self.store.look_up([probe.key for probe in probes])}
        arrived = [
            each for each in probes if each.key in records and records[each.key].arrived == each.sequence
        ]
        probes[:] = [
            each for each in probes if each.key in records and records[each.key].version == each.version
        ]
        if (newest := self.store.newest_queued(queue)) and newest.key not in records:
            probes[:] = [*probes[:: 2 if len(probes) >= _MOST_PROBES else 1], newest]
        # Not by `since`, which starts again for a job that is postponed, and so is not its place in the queue.
        return [Evidence(each.sent_at - _ORDER_MARGIN, each.priority) for each in reversed(arrived)]

    def _suspects(self, queue: str, evidence: Evidence, limit: int) -> list[Record]:
        return self.store.queued_before(queue, evidence.priority, evidence.moment, limit)

    def _mark(self, queue: str, evidence: Evidence) -> bool:
        suspects = self._suspects(queue, evidence, _BATCH)
        # A worker that does not track its jobs writes no reports, but it answers Celery's own questions.
        task_ids = [record.task_id for record in suspects]
        held = held_among(self.runtime, task_ids) if self.roster.other_readers(queue) else set()
        # A worker can park a job, and then be killed before it has said so.
        held |= {each.task_id for each in suspects if any(parked_keys(self.runtime, each.task_id))}
        self._postpone(held)
        self.store.mark_missing([record for record in suspects if record.task_id not in held])
        return True

    def _postpone(self, task_ids: set[str]) -> None:
        keys = [record_key(task_id, self.runtime.scope.environment) for task_id in task_ids]
        for start in range(0, len(keys), _BATCH):
            self.store.postpone(keys[start : start + _BATCH])
